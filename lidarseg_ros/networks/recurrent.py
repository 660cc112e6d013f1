"""Inserts recurrent units into any encoder-decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.model.metadata import INPUT_CHANNELS, RecurrentConfig
from lidarseg_ros.networks.blocks import EncoderDecoder
from lidarseg_ros.networks.recurrent_units import UNITS

_PROBE_SIZE = 32  # rows and columns of the image that determines the sites' shapes


class Recurrent(nn.Module):
    """Maps image (B, 6, H, W), motion (B, 3, H, W) and states to logits and the next states.

    `motion` has the `MOTION_CHANNELS`, in pixels. Each state is (b, channels, h, w) at its site's
    resolution. If B is a multiple of b, the batch holds windows: all first scans, then all second
    scans, and so on.
    """

    def __init__(self, network: EncoderDecoder, memory: RecurrentConfig) -> None:
        super().__init__()
        self.network, self._aligned = network, memory.aligned
        with torch.no_grad():
            image = torch.zeros(1, len(INPUT_CHANNELS), _PROBE_SIZE, _PROBE_SIZE)
            features = network.eval().encode(image)
            self._levels = [*(f"skip{n}" for n in range(1, len(features))), "bottleneck"]
            feature_maps = {"input": image, **dict(zip(self._levels, features, strict=True))}
            feature_maps["decoder"] = network.decode(features)
        network.train()
        for site in set(memory.sites) - set(feature_maps):
            raise LidarsegError(f"memory: no site {site!r}; there are: {', '.join(feature_maps)}")
        self._shapes = {
            site: x.shape[1:] for site, x in feature_maps.items() if site in memory.sites
        }
        units = {
            s: UNITS[memory.unit](shape[0], memory.hidden) for s, shape in self._shapes.items()
        }
        self._state_widths = [unit.state_width for unit in units.values()]
        self.units = nn.ModuleDict(units)

    def build_zero_states(self, batch_size: int, height: int, width: int) -> list[Tensor]:
        weight = self.network.head.weight
        return [
            weight.new_zeros(
                batch_size, channels, height * rows // _PROBE_SIZE, width * columns // _PROBE_SIZE
            )
            for channels, (_, rows, columns) in zip(
                self._state_widths, self._shapes.values(), strict=True
            )
        ]

    def forward(self, image: Tensor, motion: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        site_states = dict(zip(self.units, states, strict=True))
        pooled = torch.cat([motion, image[:, -1:]], dim=1)

        def apply_unit(site: str, x: Tensor) -> Tensor:
            nonlocal pooled
            if site not in site_states:
                return x
            if pooled.shape[-1] < x.shape[-1]:
                pooled = torch.cat([motion, image[:, -1:]], dim=1)
            cell_size = [
                fine // size for fine, size in zip(pooled.shape[2:], x.shape[2:], strict=True)
            ]
            pooled = functional.avg_pool2d(pooled, cell_size)
            outputs, batch_size = [], len(site_states[site])
            for features, cell_motion in zip(
                x.split(batch_size), pooled.split(batch_size), strict=True
            ):
                state, confidence = self._warp_state(
                    site_states[site], cell_motion, image.shape[2:]
                )
                output, site_states[site] = self.units[site](features, state, confidence)
                outputs.append(output)
            return torch.cat(outputs)

        features = self.network.encode(apply_unit("input", image))
        features = [apply_unit(site, x) for site, x in zip(self._levels, features, strict=True)]
        logits = self.network.head(apply_unit("decoder", self.network.decode(features)))
        return logits, *site_states.values()

    def _warp_state(
        self, state: Tensor, cell_motion: Tensor, size: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """Return the aligned state and its confidence, from the cell means of motion and hits."""
        columns, rows, matched, hits = cell_motion.split(1, dim=1)
        if not self._aligned:
            return state, matched.amax(dim=(2, 3), keepdim=True).sign()
        batch_size, channels, height, width = state.shape
        samples, row_indices, column_indices = (
            torch.arange(n, device=state.device) for n in (batch_size, height, width)
        )
        scale = 1 / matched.clamp(min=1e-6)
        row = (
            (row_indices[:, None] + rows * scale * (height / size[0])).round().clamp(0, height - 1)
        )
        column = (column_indices + columns * scale * (width / size[1])).round().long() % width
        cells = (samples.view(-1, 1, 1, 1) * height + row.long()) * width + column
        # The nearest cell: ONNX Runtime's bilinear sampling costs a third of the whole network.
        warped = state.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, cells.flatten())
        warped = warped.view(batch_size, height, width, channels).permute(0, 3, 1, 2)
        # Confidence is 1 from half of a cell's points matched, since edges never match fully.
        return warped, (2 * matched / hits.clamp(min=1e-6)).clamp(max=1)
