"""All that a rank beyond the first holds of a model: its share of the experts. It belongs to its maker's thread."""

import gc
from contextlib import ExitStack
from dataclasses import replace

import mlx.core as mx

from mlxmoe.distributed.messages import Work, pack_result
from mlxmoe.distributed.parallel import OwnExperts
from mlxmoe.distributed.shard import Shard
from mlxmoe.experts.manager import ExpertManager
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.formats.files import Files
from mlxmoe.kernels.backends import start_backend
from mlxmoe.kernels.dtypes import Host, from_host, to_host
from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.models.build import build_model
from mlxmoe.models.footprint import activation_type, examine, measure
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report

CLEAR_FROM = 64  # tokens; MLX keeps freed buffers, and those of a prefill are large and all of different sizes


class ExpertHost:
    def __init__(
        self,
        whole: Checkpoint,
        share: Shard,
        backend: str,
        options: LoadOptions,
        context: ForwardContext,
        report: Report,
    ) -> None:
        checkpoint, anatomy = share.checkpoint, examine(whole, backend, options)
        needs = measure(checkpoint, replace(anatomy, fixed_state=0, window_per_token=0), backend, options.dtype)
        needs = replace(needs, kv_per_token=0, score_bytes=0, expanded_key_bytes=0)  # attention is rank 0's
        self.experts = experts = ExpertManager(checkpoint, needs, options, share)
        report(Progress("note", f"{experts.plan.experts_summary}."))

        self._own, self._is_fused, self._context = OwnExperts(experts, share), anatomy.is_fused, context
        activations = activation_type(checkpoint, backend, options.dtype)
        cast_to = None if backend == "mlx" and not (options.dtype or checkpoint.half_type) else activations
        with ExitStack() as opened:
            opened.callback(mx.clear_cache)
            opened.callback(gc.collect)
            files = opened.enter_context(Files(checkpoint.files))
            kernels = start_backend(backend, cast_to if backend == "mlx" else options.dtype, options.threads, context)
            opened.callback(kernels.close)
            opened.callback(experts.close)
            experts.open(files, kernels, context, report)
            build_model(checkpoint, files, kernels, experts, cast_to, anatomy.vocabulary, report)
            experts.store.warm()
            self._opened = opened.pop_all()

    def compute(self, work: Work) -> bytes:
        experts, outputs = self.experts, []
        experts.heed_pressure()
        experts.before_pass()
        self._context.is_decoding = len(work.x) < CLEAR_FROM
        size = experts.plan.chunk  # rank 0 may have room for more tokens at once
        for at in range(0, len(work.x), size):
            part = slice(at, at + size)
            predicted = None if work.predicted is None else work.predicted[part]
            y = self._run(Work(work.layer, work.dtype, work.x[part], work.chosen[part], predicted))
            outputs += [] if y is None else [y]
        if len(work.x) >= CLEAR_FROM:
            mx.clear_cache()
        self._own.wants_prediction((work.layer + 1) % len(experts.kernels))
        return self.result(outputs)

    def _run(self, work: Work) -> Host | None:
        if self._is_fused and work.dtype == "float32":
            outputs = self._own.run_on_host(work)
        else:
            y = self._own.run(work, from_host(work.x, work.dtype))
            outputs = None if y is None else to_host(y)
        self.experts.after_pass(self.experts.activity.take_routing())
        return outputs

    def result(self, outputs: list[Host]) -> bytes:
        return pack_result(self._own.figures(), outputs)

    def close(self) -> None:
        self._opened.close()
