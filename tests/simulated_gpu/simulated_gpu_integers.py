"""Computes a few operators on the CPU for small integer tensors, which torch uses for sizes and votes.

Torch calls `install` at import, through the `torch.backends` entry point. Each such result costs a host wait.
"""

OPERATORS = (
    "mul.Tensor",
    "add.Tensor",
    "cat.default",
    "max.default",
    "sum.dim_IntList",
    "gt.Tensor",
    "fill_.Scalar",
)
libraries = []


def install():
    import warnings

    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    def override(operator):
        kernel = torch.library.get_kernel(operator, "CUDA")

        def compute(keys, *args, **kwargs):
            if (
                operator._overloadname == "Tensor"
            ):  # Python kernels are given a number where the caller wrapped one
                args = [
                    each if isinstance(each, torch.Tensor) else torch.tensor(each, device="cpu")
                    for each in args
                ]
            tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
            if (
                any(t.is_floating_point() or t.numel() > 4096 for t in tensors)
                or torch.cuda.is_current_stream_capturing()
            ):
                return kernel.call_boxed(keys, *args, **kwargs)
            result = operator(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
            return args[0].copy_(result) if operator._schema.is_mutable else result.cuda()

        libraries.append(torch.library.Library("aten", "IMPL"))
        libraries[-1].impl(operator, compute, "CUDA", with_keyset=True)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, overload in (each.split(".") for each in OPERATORS):
            override(getattr(getattr(torch.ops.aten, name), overload))
