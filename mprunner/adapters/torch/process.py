"""Holds torch to one thread and the CPU in a worker, and keeps shared tensors shared."""

from __future__ import annotations

from typing import Any

import torch

from mprunner.workers.process_adapter import ProcessAdapter


class TorchProcess(ProcessAdapter):
    def use_one_thread(self) -> None:
        torch.set_num_threads(1)  # also what keeps a fork from waiting for the parent's thread pool
        if torch._C._len_torch_function_stack():  # a worker's weights are on the CPU, whatever the parent's default is
            torch.set_default_device(None)
            if torch._C._len_torch_function_stack():  # it was started inside `with torch.device(...)`
                torch.device("cpu").__enter__()

    def is_shared(self, obj: Any) -> bool:
        """Tell whether the user has shared this tensor or storage. torch's own reducers would share any other too."""
        if isinstance(obj, torch.TypedStorage):
            obj = obj._untyped_storage
        if not isinstance(obj, torch.Tensor | torch.UntypedStorage):
            return False
        is_plain = obj.device.type == "cpu" and getattr(obj, "layout", torch.strided) == torch.strided
        return bool(is_plain and obj.is_shared())
