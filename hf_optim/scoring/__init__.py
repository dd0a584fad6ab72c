"""log p(completion | prompt) from any causal language model.

**Tokens.** Prompt and completion are encoded together, and BOS and EOS are never doubled. The completion is all that
follows the generation prompt. If the template does not end it with a special token, EOS is added, where TRL adds none.
If tokens merge across the seam, all completions of a row start at the earliest such place, as in TRL. Beyond the
model's context, the window slides by half a context at a time, and every completion token is scored once. Under
`longrope`, a score depends on the longest sequence in its batch, as it does in Transformers.

**Templates.** The text must begin with the prompt as inference renders it. A row that passes the check gets TRL's
tokens. Otherwise:

- Marks that end the prompt, as in DeepSeek-R1's template, are kept. An answer without reasoning closes them at once.
- Reasoning that the template drops is written in the marks that it reveals, or else in `<think>`. It may stand in a
  message's `reasoning_content`, `reasoning` or `thinking`, or between any well-known marks. Earlier turns' reasoning
  may be dropped where inference drops it.
- Thinking is switched on for a row that reasons. If the row's `chat_template_kwargs` switch it off, the row is refused.
- A template that reads only typed parts or JSON text, or lacks the role `developer`, is given the form that it reads.
- A message, tool call or role that the template drops gets the row refused.

**Exported messages.** `from` and `value` are `role` and `content`. `human` is `user`; `gpt`, `bot` and `model` are
`assistant`; `observation`, `tool_response` and `function` are `tool`; `function_call` and `tool_call` become an
assistant's `tool_calls`. Parts of the types `text` and `thinking` are read, and images are refused. A `refusal` is
content, and a column `functions` is `tools`. Arguments and schemas may be JSON text. The nulls with which Arrow pads
them are removed, unless the schema allows or requires them.

**Kernels.** SDPA replaces the attention kernel under attention dropout, and for heads of over 1,024 bytes. An output
layer that is not a plain linear map, such as a quantised one, builds all logits of the completions at once. A mixture
of experts' router loss counts a shared token once for each sequence, as a padded batch does.
"""

from hf_optim.scoring.sources import Scorer, Scores, SourceModel

__all__ = ["Scorer", "Scores", "SourceModel"]
