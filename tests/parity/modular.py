"""Gives diffusers' modular pipelines what the scripts here use of the others."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers as d
import torch
import transformers as t

INDEX = "modular_model_index.json"


class Modular:
    def __init__(self, kind: str, **components: Any) -> None:
        self.kind, self.components = kind, components
        self.image_processor = d.image_processor.VaeImageProcessor()

    def __getattr__(self, name: str) -> Any:
        if name == "components" or name not in self.components:
            raise AttributeError(name)
        return self.components[name]

    @property
    def denoiser(self) -> torch.nn.Module:
        """What a single file holds."""
        names = ["transformer", "text_conditioner"]
        return torch.nn.ModuleDict({name: self.components[name] for name in names})

    def pipeline(self) -> Any:
        blocks = getattr(d, getattr(d, self.kind).default_blocks_name)()
        # Flux.3 would have a language model rewrite the prompt.
        blocks.sub_blocks.pop("prompt_upsampler", None)
        pipeline = getattr(d, self.kind)(blocks=blocks)
        pipeline.update_components(**self.components)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def save_pretrained(self, folder: Path) -> None:
        """diffusers' own index would hold the folder's whole path."""
        index: dict[str, Any] = {"_class_name": self.kind}
        for name, component in self.components.items():
            component.save_pretrained(folder / name)
            index[name] = [type(component).__module__.split(".")[0], type(component).__name__]
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    @classmethod
    def from_pretrained(cls, folder: Path) -> "Modular":
        index = json.loads((folder / INDEX).read_text())
        kind, libraries = index.pop("_class_name"), {"diffusers": d, "transformers": t}
        parts = {n: getattr(libraries[of], own).from_pretrained(folder / n) for n, (of, own) in index.items()}
        return cls(kind, **{n: p.float() if isinstance(p, torch.nn.Module) else p for n, p in parts.items()})

    def set_progress_bar_config(self, **_: Any) -> None:
        pass

    def load_lora_weights(self, folder: Path | str, weight_name: str) -> None:
        self.pipeline().load_lora_weights(folder, weight_name=weight_name)

    def unload_lora_weights(self) -> None:
        self.pipeline().unload_lora_weights()

    def __call__(self, guidance_scale: float, **settings: Any) -> Any:
        pipeline = self.pipeline()
        if "Distilled" not in self.kind:
            pipeline.update_components(guider=d.ClassifierFreeGuidance(guidance_scale=guidance_scale))
        return SimpleNamespace(images=pipeline(output="images", **settings))
