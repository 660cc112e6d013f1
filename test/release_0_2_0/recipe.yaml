model: { network: sfcnet, options: { width: 8 }, projection: { height: 16, width: 64 } }
simulation: { scans: 1 }
steps: 4
save_every: 2
batch_size: 1
crop_width: 32
