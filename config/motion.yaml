# The temporal point networks with their temporal parts on and off, for scripts/check_motion.
model:
  network: spsequencenet
  classes: semantickitti-moving
  options: { voxel: 0.2, width: 16 }
simulation: { scans: 240, traffic: true }
steps: 500
batch_size: 3
crop_width: 96
learning_rate: 0.006
then:
  spsequencenet-off:
    from_scratch: true
    model:
      options: { voxel: 0.2, width: 16, global_attention: false, local_interpolation: false }
  meteornet:
    from_scratch: true
    model: { network: meteornet, options: { voxel: 0.4 } }
  meteornet-off:
    from_scratch: true
    model: { network: meteornet, options: { voxel: 0.4, scans: 1 } }
