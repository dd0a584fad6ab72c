"""Takes a repeated prompt out of the completions, where it would be scored."""

from hf_optim.data._errors import RowError, brief
from hf_optim.data._messages import (
    Messages,
    Text,
    as_messages,
    is_whole,
    parse_transcript,
    same_turns,
    says,
    split_conversations,
)

_REMEDY = "Correct it, or take the prompt from the conversations with columns={'prompt': None}."


def remove_repeated(prompt: Text, completions: list[Text]) -> tuple[Text, list[Text]]:
    """Where completions are whole conversations, move the turns that repeat the prompt out of them."""
    completions = [_read_if_repeating(text, prompt) for text in completions]
    whole = {index: text for index, text in enumerate(completions) if isinstance(text, list) and is_whole(text)}
    if not whole:
        return prompt, completions
    if isinstance(prompt, str):
        shared, _ = split_conversations(list(whole.values()))
        if any(says(message, prompt) for message in shared):
            prompt = shared
        elif isinstance(turns := _prompt_transcript(prompt), list):
            prompt = turns
        else:
            raise RowError(
                f"the prompt {brief(prompt)} is not one of the turns that the conversations share. {_REMEDY}"
            )
    prompts = []
    for index, conversation in whole.items():
        full_prompt, completions[index] = _split_after(prompt, conversation)
        prompts.append(full_prompt)
    if not all(same_turns(prompts[0], other) for other in prompts[1:]):
        raise RowError("the conversations differ in their system prompt or earlier turns. Give them the same ones.")
    return prompts[0], completions


def _prompt_transcript(prompt: Text) -> Text:
    """A `Human:` prompt as messages, without the `Assistant:` that invites the answer."""
    if isinstance(prompt, list):
        return prompt
    turns = parse_transcript(prompt if "\nAssistant:" in prompt else prompt + "\n\nAssistant:")
    if isinstance(turns, str):
        return prompt
    return turns if turns[-1]["content"].strip() else turns[:-1]


def _read_if_repeating(completion: Text, prompt: Text) -> Text:
    """A transcript that does not ask the prompt's question may be the answer to "Write a dialogue"."""
    if isinstance(completion, list) or isinstance(turns := parse_transcript(completion), str):
        return completion
    questions = [turn for turn in as_messages(_prompt_transcript(prompt), "user") if turn["role"] == "user"]
    return turns if any(same_turns([turn], questions[-1:]) for turn in turns) else completion


def _split_system(messages: Messages) -> tuple[Messages, Messages]:
    count = 0
    while count < len(messages) and messages[count]["role"] in ("system", "developer"):
        count += 1
    return messages[:count], messages[count:]


def _split_after(prompt: Messages, conversation: Messages) -> tuple[Messages, Messages]:
    """The prompt, with any system prompt and earlier turns that only the conversation has, and the answer."""
    if len(conversation) > len(prompt) and same_turns(conversation[: len(prompt)], prompt):
        return prompt, conversation[len(prompt) :]
    (system, asked), (own_system, turns) = _split_system(prompt), _split_system(conversation)
    if system and own_system and not same_turns(system, own_system):
        raise RowError(f"the prompt and a completion have different system prompts. {_REMEDY}")
    for end in sorted(range(1, len(turns)), key=lambda end: (end != len(asked), -end)):
        overlap = min(end, len(asked))
        if overlap and same_turns(turns[end - overlap : end], asked[-overlap:]):
            return (system or own_system) + turns[: end - overlap] + asked, turns[end:]
    if own_system or prompt[-1]["role"] == "user" or same_turns(asked[:1], turns[:1]):
        raise RowError(f"a completion is a whole conversation, but its turns differ from the prompt's. {_REMEDY}")
    return prompt, conversation  # the user has the next turn, so this continues the prompt
