"""The module paths and names of earlier releases, which stay importable."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A module that has only moved is the new one. With a tuple, the names that it no longer has are looked up there.
MOVED: dict[str, str | tuple[str, ...]] = {
    "data.features": "features.fbank",
    "data.loader": ("data.schedule",),
    "data.preparation.config": ("data.records",),
    "decoding.export": "export.export",
    "decoding.native_search": "decoding.search.native",
    "decoding.onnx_graphs": "export.onnx_graphs",
    "decoding.plain_search": "decoding.search.plain",
    "decoding.recordings": "decoding.transcribe.recordings",
    "decoding.search": ("decoding.search.searcher",),
    "decoding.search_config": ("decoding.search.config", "constants"),
    "decoding.trained": "checkpoint.trained",
    "decoding.transcriber": "decoding.transcribe.transcriber",
    "decoding.transcript": "decoding.transcribe.transcript",
    "losses.build": "native.build",
    "losses.library": "native.library",
    "model.attention": "model.conformer.attention",
    "model.averaging": "checkpoint.averaging",
    "model.checkpoint": "checkpoint.contents",
    "model.config": ("model.conformer.config", "model.conformer.family", "features.frames"),
    "model.conformer": ("model.conformer.plain", "model.conformer.fused"),
    "model.fused": (),
    "model.fused.encoder": "model.conformer.fused",
    "model.fused.functions": "model.conformer.functions",
    "model.fused.maps": "model.conformer.maps",
    "model.fused.switch": "model.fast_paths",
    "model.health": ("checkpoint.health",),
    "model.layers": ("model.conformer.layers", "model.scaled", "model.encoder", "model.fast_paths"),
    "model.safe_load": "checkpoint.safe_load",
    "model.subsampling": "model.conformer.subsampling",
    "training.checkpoints": ("training.state.start", "training.state.saver"),
    "training.config": ("model.conformer.family",),
    "training.dumps": "training.diagnose.dumps",
    "training.guard": ("training.guard.decisions",),
    "training.incidents": "training.guard.incidents",
    "training.loss_scale": "training.step.loss_scale",
    "training.metrics": "training.step.metrics",
    "training.objective": "training.step.objective",
    "training.passes": "training.step.passes",
    "training.pictures": "training.diagnose.pictures",
    "training.plan": ("training.stored_flags",),
    "training.ranks": "training.step.ranks",
    "training.replay": "training.diagnose.replay",
    "training.restore": ("training.state.restore", "training.state.saver"),
    "training.screening": "training.guard.screening",
    "training.state": ("training.state.position", "training.state.average", "training.state.snapshots"),
    "training.step": ("training.training_step",),
    "training.tracing": "training.diagnose.tracing",
    "training.triage": ("training.guard.triage",),
    "training.weights": "training.guard.weights",
}
RENAMED = {
    "ModelConfig": "ConformerConfig",
    "ModelOptions": "ConformerOptions",
    "Report": "RankReport",
    "clear_the_way": "set_aside_stale_files",
}

_PREFIX = "icefall_stable."


class _ForwardingModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        # `from package import module` asks for the attribute first, perhaps while the other modules are half imported.
        if not name.startswith("__") and not PathFinder.find_spec(name, vars(self).get("__path__", [])):
            for home in self._homes():
                if hasattr(home, RENAMED.get(name, name)):
                    return getattr(home, RENAMED.get(name, name))
        if name == "__all__":
            return [name for module in (self, *self._homes()) for name in vars(module) if name[0] != "_"] + [
                old for old in RENAMED if hasattr(self, old)
            ]
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def _homes(self) -> list[ModuleType]:
        return [import_module(_PREFIX + home) for home in MOVED[self.__name__.removeprefix(_PREFIX)]]


class _Importer(SourceFileLoader):
    """Finds and loads the modules in MOVED. `path` is empty for one that has no file any more."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or name.removeprefix(_PREFIX) not in MOVED:
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = cls(name, spec.origin)
            return spec
        return ModuleSpec(name, cls(name, ""), is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _ForwardingModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        elif isinstance(home := MOVED[self.name.removeprefix(_PREFIX)], str):
            sys.modules[self.name] = import_module(_PREFIX + home)


def install_aliases() -> None:
    sys.meta_path.insert(0, _Importer)
