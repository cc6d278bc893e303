"""Our C kernels, and the back end that puts them into an mlx-lm model. The extension may be absent."""

from importlib import import_module


def problem() -> str | None:
    """Why the kernels cannot be used, and the remedy; None if they can."""
    try:
        import_module("mlxmoe.kernels.native._kernels")
    except ImportError:
        return (
            "The native kernels were not built: install a C compiler and Python's headers "
            "(on a Mac, `xcode-select --install`), then install mlxmoe again."
        )
    return None


def guard_mapping(mapping: object) -> object:
    """While the result is kept, reading past the end of a truncated file gives zeros, if the extension was built."""
    return None if problem() else import_module("mlxmoe.kernels.native._kernels").guard_mapping(mapping)
