"""The one loader: it surveys a checkpoint from its shapes, and then puts the model in memory."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import mlx.core as mx

from mlxmoe.architectures.rope import length_switch
from mlxmoe.experts.manager import ExpertManager, Experts
from mlxmoe.experts.plan import Footprint
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.formats.files import Files
from mlxmoe.kernels.backends import start_backend
from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.kv.batched import attend_by_sequence
from mlxmoe.kv.quantized import quantized
from mlxmoe.models.build import build_model
from mlxmoe.models.compiled import CompiledBlocks
from mlxmoe.models.decoder import LibraryDecoder
from mlxmoe.models.footprint import Anatomy, activation_type, examine, measure
from mlxmoe.models.long_rope import LongRopeDecoder
from mlxmoe.models.recorded.recorder import record
from mlxmoe.models.tuning import Choices, Tuning
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report
from mlxmoe.sparsity.attach import attach
from mlxmoe.sparsity.plan import SparsityPlan, plan_sparsity

if TYPE_CHECKING:
    from mlxmoe.models.recorded.decoder import RecordedDecoder

Decoder: TypeAlias = "LibraryDecoder | RecordedDecoder"
Watch = Callable[[Any], None]


@dataclass(frozen=True)
class Survey:
    backend: str
    options: LoadOptions  # with what tuning chose
    tuned: Choices
    anatomy: Anatomy
    needs: Footprint
    sparsity: SparsityPlan | None
    casts_weights: bool  # at each use


def survey(
    checkpoint: Checkpoint,
    backend: str,
    options: LoadOptions,
    report: Report,
    tuning: Tuning | None = None,
    may_record: bool = True,
    experts_only: bool = False,
) -> Survey:
    sparsity = None if experts_only else plan_sparsity(checkpoint, backend, options)
    anatomy = examine(checkpoint, backend, options, may_record and not experts_only)
    if experts_only:
        anatomy = replace(anatomy, kv_per_token=0, fixed_state=0, window_per_token=0)
    needs = measure(checkpoint, anatomy, backend, options.dtype)
    if sparsity:
        needs = replace(needs, shared=needs.shared + sparsity.nbytes)
    tuned = tuning.choices(options, needs, report) if tuning else {}
    casts_weights = activation_type(checkpoint, backend, options.dtype) != checkpoint.dtype
    return Survey(backend, replace(options, **tuned), tuned, anatomy, needs, sparsity, casts_weights)


class LoadedModel:
    """It belongs to the thread that made it."""

    # From each sequence's tokens and cache to the logits of all the tokens, in order, if the pass wants them.
    decoder: "Decoder | LongRopeDecoder"  # unless the checkpoint holds only experts

    def __init__(
        self,
        checkpoint: Checkpoint,
        found: Survey,
        report: Report,
        wrap: Callable[[ExpertManager], Experts] | None = None,
        watch: Watch | None = None,
    ) -> None:
        """The layers reach their experts through `wrap`'s result. `watch` is given the layers, to record them."""
        self.survey, self.options, self.context = replace(found, sparsity=None), found.options, ForwardContext()
        self.manager = manager = ExpertManager(checkpoint, found.needs, found.options, self.context, report)
        has_layers = any(matrix.role != "expert" for matrix in checkpoint.matrices.values())
        summary = f"{manager.plan.summary} The back end is {found.backend}"
        report(Progress("note", f"{summary if has_layers else manager.plan.experts_summary}."))

        dtype, is_mlx = found.options.dtype, found.backend == "mlx"
        keeps_types = is_mlx and not (dtype or checkpoint.half_type)
        cast_to = None if keeps_types else activation_type(checkpoint, found.backend, dtype)
        with ExitStack() as opened:
            opened.callback(_release_memory)
            files = opened.enter_context(Files(checkpoint.files))
            self.backend = start_backend(
                found.backend, cast_to if is_mlx else dtype, self.options.threads, self.context
            )
            opened.callback(self.backend.close)
            opened.callback(manager.close)
            manager.open(files, self.backend)
            self.experts = wrap(manager) if wrap else manager
            vocabulary = found.anatomy.vocabulary
            model = build_model(checkpoint, files, self.backend, manager, self.experts, cast_to, vocabulary, report)
            if has_layers:
                self.decoder = decoder = self._make_decoder(model, checkpoint, found, report, watch)
                if switch := length_switch(model):
                    switch.is_long = True
                    long = self._record(model, checkpoint, found) if found.anatomy.recorded_width else decoder
                    self.decoder = LongRopeDecoder(decoder, long, switch, self.context)
                opened.callback(delattr, self, "decoder")
            manager.finish_loading()
            mx.clear_cache()
            self._opened = opened.pop_all()

    def _make_decoder(
        self, model: Any, checkpoint: Checkpoint, found: Survey, report: Report, watch: Watch | None
    ) -> Decoder:
        backend, manager, anatomy = self.backend, self.manager, found.anatomy
        if found.sparsity:
            found.sparsity.check_weights(model)
            report(Progress("warning", found.sparsity.summary))
        if anatomy.recorded_width:
            return self._record(model, checkpoint, found)
        if reason := anatomy.recording_obstacle:
            report(Progress("note", f"Only this model's matrices run natively, which is slower, because {reason}."))
        model = backend.adapt(model)
        if not anatomy.batch_obstacle:
            attend_by_sequence(model)
        if found.sparsity:
            attach(found.sparsity, model, self.context)
        manager.predictor.learn(model, list(checkpoint.expert_layers))
        if watch:
            watch(model)
        elif backend.is_lazy:
            blocks = CompiledBlocks(model, manager.activity, self._may_compile, self._may_compile_experts)
            manager.on_store_change = blocks.forget
        by_token = not backend.is_lazy and not watch  # a model that is watched gives no replies
        return LibraryDecoder(model, self.context, found.needs, by_token, anatomy.batch_obstacle, report)

    def _record(self, model: Any, checkpoint: Checkpoint, found: Survey) -> "RecordedDecoder":
        from mlxmoe.models.recorded.decoder import RecordedDecoder  # which needs the native kernels

        recording = record(model, list(checkpoint.expert_layers), self.options.kv_bits, found.sparsity)
        dtype = self.options.dtype
        return RecordedDecoder(recording, model, self.backend, self.experts, dtype, self.context, found.sparsity)

    def _may_compile(self) -> bool:
        return self.options.compile and self.context.is_decoding

    def _may_compile_experts(self) -> bool:
        """Whether blocks with experts may be compiled too.

        Unless they are mapped here, they are waited for in mid-block, which a compiled graph cannot do. Fused kernels
        may round differently, so a reply that must repeat takes the form that every placement has.
        """
        return self.experts is self.manager and not self.manager.is_streamed and not self.context.must_repeat

    def make_cache(self) -> list[Any]:
        caches, bits = self.decoder.make_cache(), self.options.kv_bits
        return quantized(caches, bits) if bits else caches

    def close(self) -> None:
        self._opened.close()


def _release_memory() -> None:
    mx.synchronize()
    gc.collect()  # patched layers are in cycles with their classes
    mx.clear_cache()
