"""Each op's CUDA kernel on torch's tensors, on a GPU or emulated."""

import numpy as np
import torch

from lowering.tools.benchmarks.launchers import Launchers

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Kernels(Launchers):
    def __init__(self, library, device):
        super().__init__(library)
        self.device = device

    def tensors(self, arrays, dtype):
        given = [torch.from_numpy(np.array(array)) for array in arrays]
        return [x.to(self.device, dtype if x.is_floating_point() else None) for x in given]

    def run(self, op, tensors, attributes):
        name = "".join(f"_{c.lower()}" if c.isupper() else c for c in op.name)[1:]
        outputs = getattr(self, name)(*tensors, **attributes)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def empty(self, like, *shape, dtype=None):
        """All ones is NaN or -1, so an element that is never written shows."""
        output = super().empty(like, *shape, dtype=dtype)
        output.view(-1).view(torch.uint8).fill_(255)
        return output

    def float_group_attention(self, query, key, value, keys, values, last, columns, window, **_):
        last = None if columns == query.shape[1] else last
        return self.loop_attention(query, key, value, keys, values, last, window=max(window, 0))

    def rotary(self, x, cos, sin, head_count):
        output, (batch, tokens, pairs) = self.empty(x, *x.shape), cos.shape
        self._launch("Rotary", x.dtype, x, cos, sin, output, batch * tokens, head_count, pairs)
        return output

    def last_positions(self, x, wanted, to_follow, extra):
        return self.last_real_positions(x, None, wanted, to_follow, extra)

    def last_real_positions(self, x, last, wanted, to_follow, extra):
        batch, tokens, width = x.shape
        kept = min(max(int(wanted + extra - to_follow), 0), tokens)
        output = self.empty(x, batch, kept, width)
        self._launch("LastPositions", x.dtype, x, last, output, batch, tokens, kept, width)
        return output

    def place_tokens(self, ids, positions, mask):
        outputs = (
            self.empty(ids, *ids.shape),
            self.empty(ids, *ids.shape),
            self.empty(ids, len(ids), dtype=torch.int32),
            self.empty(ids, *ids.shape, 1, dtype=torch.float32).fill_(7),  # NaN is a result here
        )
        self._launch("PlaceTokens", ids, positions, mask, *outputs, *ids.shape, mask.shape[1])
        return outputs

    def block_embedding(self, ids, codes, scales, offsets, bits):
        rows, groups, group_bytes = codes.shape
        group = group_bytes * 8 // bits
        output = self.empty(scales, *ids.shape, groups * group)
        sizes = ids.numel(), rows, groups, offsets.shape[1], group, bits
        self._launch("BlockEmbedding", ids, codes, scales, offsets, output, *sizes)
        return output


def arrays(tensors):
    """Copies, with floats widened."""
    return [(x.float() if x.is_floating_point() else x).cpu().numpy().copy() for x in tensors]
