"""The table at the start of a packed adapter, which the kernels read: one row of int32 for each linear layer.

In the kernels, `linear` is the index of such a row.

Offsets count UNIT bytes from the start of the adapter, and 0 means absent. Ranks are padded with zeros to
a multiple of RANK_STEP.

For an MoE's linear layers, A and each B have a leading dimension for the expert, and slices may share their rows of A.
A factor that is the same for all experts is there once.
"""

ALIGNMENT = 256  # of an adapter in the arena, and of each of its tensors. Kernels take its offset in these units
UNIT = 16
RANK_STEP = 8
MAX_SLICES = 4

A = 0  # [sum of the slices' ranks, inputs], in the model's dtype
NORM = 1  # in the model's dtype: replaces the weight of the layer's input norm, [inputs], then those after it
GAIN = 2  # [outputs] float32
BIAS = 3  # [outputs] float32
SLICES = 4  # then these, for each slice:
B = 0  # [rank, width], in the model's dtype
RANK = 1
FIRST = 2  # the slice's first row in A; for a slice that is absent, where it would be
SCALE = 3  # the bits of a float32
SLICE_FIELDS = 4

FIELDS = SLICES + MAX_SLICES * SLICE_FIELDS
EXPERT_ROWS = FIELDS - SLICE_FIELDS + FIRST  # of one expert's A: where the last slice would start
COMMON = FIELDS - SLICE_FIELDS + B  # experts have no last slice. Bit 0: all have the same A. Bit 1 + n: the same n-th B
