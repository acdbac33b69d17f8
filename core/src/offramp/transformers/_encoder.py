"""Models that are called once for an input: encoders, classifiers and vision models."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from offramp import Example, OfframpError
from offramp.transformers._attention import attention

_TEXT = "input_ids", "attention_mask", "token_type_ids"
_OTHER_SEQUENCES = "input_values", "attention_mask", "decoder_input_ids", "decoder_attention_mask"


class Wrapper(nn.Module):
    """Has the model's own submodules, so that the plan and `lower`'s options use its paths."""

    wrapped: Any

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.training = False
        self._modules.update(model._modules)
        self.__dict__["wrapped"] = model


class Encoder(Wrapper):
    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        return dict(self.outputs(inputs))

    def output_class(self, inputs: Mapping[str, Tensor]) -> str:
        try:
            return type(self.outputs(inputs)).__name__
        except Exception as error:
            raise OfframpError(
                f"{type(self.wrapped).__name__} fails on an example of {', '.join(inputs)} "
                f"({type(error).__name__}: {error}). Pass all that it needs, as in "
                'inputs=processor(..., return_tensors="pt")'
            ) from error

    def outputs(self, inputs: Mapping[str, Tensor]) -> Any:
        model = self.wrapped
        flags = {"use_cache": False} if "use_cache" in parameters(model) else {}
        with attention(model):
            return model.forward(**cast(inputs, model.dtype), **flags, return_dict=True)


def parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def cast(inputs: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def position_limit(config: Any) -> int | None:
    """The longest sequence that the model has positions for."""
    names = "max_target_positions", "max_position_embeddings"
    limits = (getattr(config.get_text_config(decoder=True), name, None) for name in names)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def example(model: Any, config: Any, processor: Any, given: Mapping[str, Any] | None) -> Example:
    """Inputs as the model's tokenizer or processor makes them, with their dynamic axes."""
    inputs = _made_up(model, config, processor) if given is None else dict(given)
    if not all(isinstance(x, Tensor) and x.ndim and len(x) for x in inputs.values()):
        raise OfframpError('inputs must be batches of tensors, as return_tensors="pt" gives')
    # Export would fix a batch of 1.
    inputs = {n: torch.cat([x, x]) if len(x) == 1 else x.clone() for n, x in inputs.items()}
    batch, shapes = Dim("batch", min=1), {}
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    length = Dim("length", min=1, max=limit if isinstance(limit, int) and limit > 0 else None)
    for name, x in inputs.items():
        shapes[name] = {0: batch}
        if name in _TEXT and "input_ids" in inputs:
            shapes[name][x.ndim - 1] = length
        elif name in _OTHER_SEQUENCES:
            shapes[name][1] = Dim.AUTO
        elif name.startswith("pixel_"):
            # Images need not come in pairs with texts.
            shapes[name] = {0: Dim.AUTO if "input_ids" in inputs else batch}
            if not _attends_over_patches(getattr(config, "vision_config", config)):
                shapes[name] |= {x.ndim - 2: Dim.AUTO, x.ndim - 1: Dim.AUTO}
    return Example((inputs,), dynamic_shapes=(shapes,))


def _attends_over_patches(config: Any) -> bool:
    """Such a model has positions for one image size. ConvNeXt has patches, but no attention."""
    return hasattr(config, "patch_size") and any("heads" in name for name in config.to_dict())


def inputs_of(example: Example | None) -> dict[str, Tensor]:
    return example.args[0] if example and example.args else {}


def _made_up(model: Any, config: Any, processor: Any) -> dict[str, Tensor]:
    takes, inputs, random = parameters(model), {}, torch.Generator().manual_seed(0)
    if "input_ids" in takes:
        text = config.get_text_config()
        # A multiple-choice model takes several texts for each question.
        shape = (2, 3, 7) if type(model).__name__.endswith("ForMultipleChoice") else (2, 7)
        tokens = torch.randint(
            min(3, text.vocab_size - 1), text.vocab_size, shape, generator=random
        )
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if getattr(text, "type_vocab_size", 0):
            inputs["token_type_ids"] = torch.zeros_like(tokens)
    if "pixel_values" in takes:
        image = _image_shape(getattr(config, "vision_config", config), processor)
        inputs["pixel_values"] = torch.randn(2, *image, generator=random)
    if "input_values" in takes:
        inputs["input_values"] = torch.randn(2, 8000, generator=random)
        if getattr(config, "feat_extract_norm", None) == "layer":
            inputs["attention_mask"] = torch.ones(2, 8000, dtype=torch.long)
    if "input_features" in takes and hasattr(config, "num_mel_bins"):
        strides = [m.stride[0] for m in model.modules() if isinstance(m, nn.Conv1d)]
        frames = config.max_source_positions * int(np.prod(strides))
        inputs["input_features"] = torch.randn(2, config.num_mel_bins, frames, generator=random)
    if not inputs:
        raise OfframpError(
            f"cannot tell what {type(model).__name__} takes from its config. Pass an example, as "
            'in inputs=processor(..., return_tensors="pt")'
        )
    return {name: x for name, x in inputs.items() if name in takes}


def _image_shape(config: Any, processor: Any) -> tuple[int, ...]:
    channels = getattr(config, "num_channels", 3)
    images = getattr(processor, "image_processor", processor)
    if hasattr(images, "preprocess") and channels == 3:
        blank = np.zeros((256, 256, 3), np.uint8)
        return tuple(images(blank, return_tensors="pt")["pixel_values"].shape[1:])
    size = getattr(config, "image_size", 224)
    return (channels, size, size) if isinstance(size, int) else (channels, *size)
