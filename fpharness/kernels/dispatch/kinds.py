"""Sorts torch's functions into kinds. A scope has one handler for each kind.

A run on a CPU has to predict a run on a GPU, so the kinds follow CUDA's autocast lists, from ``ATen/autocast_mode.h``.
The names after a ``|`` are not on those lists, but torch implements them by calling functions that are on the lists.
They must be named here because a function mode sees only the outermost call.
"""

from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.torch_compat import OPERATOR_HOMES, constant_when_compiled

_NAMES = {
    # Autocast runs these in half precision.
    "linear": "linear",
    "matmul": """
        _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
        addmm addmv addr matmul einsum mm mv vecdot linalg_vecdot addbmm baddbmm bmm chain_matmul multi_dot
        linalg_multi_dot | __matmul__ __rmatmul__""",
    "grouped matmul": "_grouped_mm",
    "attention": "scaled_dot_product_attention",
    "recurrent cell": "gru_cell rnn_tanh_cell rnn_relu_cell",
    "lstm cell": "lstm_cell",
    "lstm stack": "lstm",
    "recurrent stack": "gru rnn_tanh rnn_relu",
    "multi-head attention": "multi_head_attention_forward",
    # Autocast runs these in FP32.
    "loss": """
        poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
        huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
        multi_margin_loss binary_cross_entropy_with_logits | cross_entropy ctc_loss binary_cross_entropy
        multilabel_soft_margin_loss gaussian_nll_loss triplet_margin_with_distance_loss""",
    "norm layer": "layer_norm rms_norm group_norm",
    "sum": "sum",
    "norm": "norm matrix_norm linalg_matrix_norm",
    "interpolation": "interpolate",
    "autocast to fp32": """
        acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus native_layer_norm
        frobenius_norm cosine_similarity dist renorm logsumexp upsample_nearest1d
        _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
        _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
        upsample_bicubic2d prod softmax log_softmax cumprod cumsum vector_norm
        linalg_vector_norm | __pow__ __rpow__ __rdiv__ square arccos arcsin softmin
        normalize pairwise_distance sum_to_size ldexp mvlgamma multigammaln trapz
        trapezoid cumulative_trapezoid""",
    # Autocast promotes the operands of these to the most precise dtype among them.
    "promoting matmul": "bilinear dot vdot tensordot | inner",
    "promoting": "addcdiv addcmul atan2 cross index_put scatter_add | arctan2",
    "grid sampling": "grid_sampler | grid_sample grid_sampler_2d grid_sampler_3d",
    # These are on no CUDA list, so they keep their input's dtype. The CPU's autocast would upcast or reject them.
    "unlisted": """
        avg_pool3d adaptive_avg_pool3d max_pool3d max_pool3d_with_indices adaptive_max_pool3d
        adaptive_max_pool3d_with_indices fractional_max_pool2d fractional_max_pool2d_with_indices fractional_max_pool3d
        fractional_max_pool3d_with_indices max_unpool1d max_unpool2d max_unpool3d pad rrelu trace lp_pool3d""",
    "join": "cat concat concatenate stack hstack vstack dstack row_stack column_stack",
    # These have no correct half-precision kernel. Most of torch.fft and torch.linalg are added to them below.
    "fp32 only": """
        complex polar view_as_complex stft istft cdist pdist quantile nanquantile cov corrcoef logcumsumexp
        matrix_exp matrix_power det logdet slogdet inverse pinverse cholesky cholesky_inverse cholesky_solve lu
        _lu_with_info lu_solve qr geqrf orgqr ormqr svd svd_lowrank pca_lowrank lobpcg triangular_solve nuclear_norm
        i1 i1e ndtri log_ndtr erfcx zeta local_response_norm _upsample_bilinear2d_aa _upsample_bicubic2d_aa""",
    # These reject operands of mixed dtypes. Such operands arise after a layer or a function that runs in FP32.
    "one dtype": """
        lerp scatter scatter_reduce index_add index_copy index_reduce masked_scatter put meshgrid cartesian_prod
        searchsorted bucketize heaviside isclose allclose native_group_norm
        _unsafe_masked_index_put_accumulate""",
    # The remaining kinds are explained at their handlers.
    "sparse matmul": "_sparse_mm _sparse_addmm smm hspmm",
    "embedding bag": "embedding_bag",
    "linear and loss": "linear_cross_entropy",
    "softmax gradient": "_softmax_backward_data",
    "write": """
        __setitem__ index_put_ index_add_ index_copy_ index_reduce_ scatter_ scatter_add_ scatter_reduce_
        masked_scatter_ lerp_ addmm_ addmv_ addbmm_ baddbmm_""",
    "arithmetic": "add sub mul div mean var std __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__",
    "add in place": "add_ __iadd__",
    "fill": "masked_fill masked_fill_ index_fill index_fill_ fill_ where full_like new_full new_tensor sub_ __isub__",
    "running statistics": "batch_norm instance_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update",
    # These have no handler. Only lineage.py looks for them.
    "cast": "to float type type_as",
    "indexing": "__getitem__",
}
_NAMESPACES = (torch, Tensor, F, *OPERATOR_HOMES, torch.linalg, torch.special, torch.fft, torch.ops.aten)
_WORK_IN_ANY_DTYPE = ("cross", "diagonal", "fftshift", "ifftshift")
_KINDS: dict[Any, str] = {
    function: "fp32 only"
    for namespace in (torch.fft, torch.linalg)
    for name, function in vars(namespace).items()
    if isinstance(function, BuiltinFunctionType) and not name.startswith("_") and name not in _WORK_IN_ANY_DTYPE
}
_KINDS |= {
    function: kind
    for kind, names in _NAMES.items()
    for name in names.replace("|", "").split()
    for namespace in _NAMESPACES
    if callable(function := getattr(namespace, name, None))
}
_KINDS |= dict.fromkeys((torch.sparse.mm, torch.sparse.addmm, torch.sparse.sampled_addmm), "sparse matmul")
_KINDS |= {F.embedding: "embedding", F.dropout: "dropout"}
_KINDS |= dict.fromkeys((torch.autograd.backward, torch.autograd.grad, Tensor.backward), "backward")


# These are matched by name, because they exist only once another package has been imported.
_KINDS_BY_NAME = {"grouped_mm_fallback": "grouped matmul", "tag_activation_checkpoint": "compiled checkpoint"}
_NEED_MASTER_WEIGHT = {
    *("data", "detach", "grad", "grad_fn", "is_leaf", "register_hook", "__setitem__"),
    *("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"),
}


@constant_when_compiled
def name_of(function: Any) -> str:
    """Return the function's name. For the getter or setter of a tensor's attribute, return the attribute's name."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


@constant_when_compiled
def kind_of(function: Any) -> str:
    """Return the kind of a torch function, tensor method or ATen operator. Most have no kind, and get ``""``."""
    return _KINDS.get(function) or _KINDS_BY_NAME.get(getattr(function, "__name__", ""), "")


@constant_when_compiled
def needs_master_weight(function: Any) -> bool:
    """Return True if the function writes to its first argument, returns a writable alias, or accesses its gradient."""
    name = name_of(function)
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _NEED_MASTER_WEIGHT or getattr(function, "__name__", "") == "__set__"
