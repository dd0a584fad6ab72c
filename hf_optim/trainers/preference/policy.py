"""What can be known of the policy before its weights are loaded."""

from typing import Any

from torch import nn
from transformers import ProcessorMixin

from hf_optim.scoring.architecture import base_model, context_length, require_causal_model, virtual_tokens
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.scoring.reasoning import LosslessEncoder
from hf_optim.scoring.rendering import Encoder
from hf_optim.trainers.arguments import loading_options
from hf_optim.trainers.preference.config import PreferenceConfig
from hf_optim.trainers.preference.rows import Grader, RowEncoder


class Policy:
    """Its tokenizer, and the length limit: `max_length`, or its context if that is shorter."""

    def __init__(
        self,
        model: str | nn.Module,
        args: PreferenceConfig,
        processing_class: Any = None,
        peft_config: Any = None,
        will_load: bool = True,
    ) -> None:
        options = loading_options(args)
        if isinstance(model, str):
            checkpoint = Checkpoint(model, options)
            if checkpoint.base is not None:
                raise ValueError(
                    f"{model!r} is an adapter. Load it with `AutoPeftModelForCausalLM.from_pretrained(..., "
                    "is_trainable=True)` and pass the model, or merge it first."
                )
            if will_load:
                checkpoint.check_loadable(allow_pickles=True)
            config = checkpoint.config
        else:
            require_causal_model(model)
            config = base_model(model).config
            peft_config = getattr(model, "active_peft_config", peft_config)
        if processing_class is None:
            if not config.name_or_path:
                raise ValueError("The model was built in memory, so pass its tokenizer as `processing_class`.")
            processing_class = Checkpoint(config.name_or_path, options).tokenizer()
        self._template_kwargs = {}
        if isinstance(processing_class, ProcessorMixin):
            if processing_class.tokenizer.chat_template is None and processing_class.chat_template is not None:
                self._template_kwargs["chat_template"] = processing_class.chat_template
            processing_class = processing_class.tokenizer
        self.tokenizer = processing_class
        context = context_length(config)
        limits = [args.max_length, context and context - virtual_tokens(peft_config)]
        self._max_length = min((limit for limit in limits if limit), default=None)
        self._length_column = args.length_column_name
        self._keeps_end = args.truncation_mode == "keep_end"

    def row_encoder(self, grader: Grader, encoder_class: type[Encoder] = LosslessEncoder) -> RowEncoder:
        encoder = encoder_class(self.tokenizer, self._template_kwargs)
        return RowEncoder(encoder, grader, self._max_length, self._length_column, self._keeps_end)
