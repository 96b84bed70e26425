"""User-facing errors."""


class RcnnError(Exception):
    """An error that the user can correct. The message names the file or setting, and the remedy."""


class PluginError(RcnnError):
    """A plugin raised an exception, or returned an invalid result."""


OUT_OF_DEVICE_MEMORY = (
    "The GPU ran out of memory, even with the smallest batch. Stop other programs that use it, lower "
    "features.size, raise finetune.frozen, or use --device cpu."
)


def is_device_out_of_memory(error: RuntimeError) -> bool:
    """Return whether PyTorch raised `error` for a failed GPU allocation. Does not import PyTorch."""
    # MPS raises a plain RuntimeError: the second message is for one tensor above its maximum buffer size.
    mps_messages = ("MPS backend out of memory", "Invalid buffer size")
    return type(error).__name__ == "OutOfMemoryError" or str(error).startswith(mps_messages)
