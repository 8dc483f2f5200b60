"""The workspace of linear algebra on the CPU.

LAPACK overwrites its operands and wants them by columns, so each kernel works on copies of the
whole batch. It also asks for work arrays, which serve one matrix after another.
"""

import math
from collections.abc import Callable
from functools import partial

from meshplan.adapters.pytorch.program import OpCall
from meshplan.adapters.pytorch.settings import Cpu

_BLOCK_COLUMNS = 128
"""The most that a blocked algorithm keeps beside the matrix."""
_STATUS_BYTES = 512
"""Error codes are checked through a few small tensors."""


def _lapack_bytes(call: OpCall, cpu: Cpu, copies: int, squares: int) -> int:
    """`copies` of the matrices, and work arrays of `squares` times the shorter side squared."""
    matrices = [value for value in call.inputs if value.rank > 1]
    first = matrices[0]
    rows, columns = first.shape[-2:]
    work = squares * min(rows, columns) ** 2 + _BLOCK_COLUMNS * max(rows, columns)
    # Per matrix there are pivots or singular values, in up to 64 bits, and an error code.
    vectors = 2 * 8 * (first.elements // max(min(rows, columns), 1))
    # Operands that are broadcast against each other are copied at the size of the result.
    batch = max(math.prod(value.shape[:-2]) for value in (*matrices, *call.outputs))
    copied = sum(batch * value.shape[-2] * value.shape[-1] for value in matrices)
    return int((copies * copied + work) * first.dtype.itemsize + vectors + _STATUS_BYTES)


def _kernels(names: str, copies: int, squares: int = 0) -> dict[str, Callable[[OpCall, Cpu], int]]:
    return dict.fromkeys(names.split(), partial(_lapack_bytes, copies=copies, squares=squares))


LINALG_KERNELS = {
    **_kernels("_linalg_solve_ex _linalg_det _linalg_slogdet linalg_lu_factor_ex", copies=0),
    **_kernels("linalg_cholesky_ex cholesky_inverse linalg_householder_product", copies=0),
    **_kernels("linalg_inv_ex linalg_lu linalg_lu_solve linalg_qr lu_unpack", copies=1),
    **_kernels("linalg_solve_triangular triangular_solve cholesky_solve", copies=1),
    **_kernels("_linalg_eigh", copies=1, squares=2),
    **_kernels("_linalg_svd", copies=1, squares=5),
    **_kernels("linalg_pinv", copies=4, squares=5),
    **_kernels("linalg_eig linalg_eigvals _linalg_eigvals", copies=4, squares=3),
    **_kernels("linalg_matrix_exp", copies=14),  # It holds the powers of a Taylor series.
}
