"""Finds the option that an unknown name was meant to be."""

import difflib
from collections.abc import Collection

# What mlx-lm, transformers, llama.cpp, Ollama, vLLM and OpenAI's API call our options.
OTHER_NAMES = {
    "temperature": ("temp", "do_sample"),
    "max_tokens": ("max_new_tokens", "max_length", "max_completion_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_new_tokens", "min_length"),
    "context": ("ctx", "n_ctx", "num_ctx", "ctx_size", "context_length", "max_kv_size", "max_model_len"),
    "repetition_penalty": ("repeat_penalty",),
    "stop": ("stop_sequences", "stop_strings", "stop_words", "extra_eos_token"),
    "system": ("system_prompt", "system_message"),
    "raw": ("ignore_chat_template",),
    "prompt_format": ("chat_template", "chat_template_file", "template"),
    "template_args": ("chat_template_config", "chat_template_args", "chat_template_kwargs", "enable_thinking"),
    "json_schema": ("schema", "response_format"),
    "logprobs": ("top_logprobs",),
    "bits": ("quantize", "quantization", "q_bits"),
    "dtype": ("torch_dtype",),
    "threads": ("n_threads", "num_thread"),
}
LIKENESS = 0.8  # difflib's usual 0.6 takes `temp` for `system`


def likely_option(name: str, known: Collection[str]) -> str | None:
    """The known option of which `name` is another program's name, the start, or a misspelling."""
    name = name.lower().strip("-").replace("-", "_")
    meanings = {option: option for option in known}
    meanings |= {other: option for option, others in OTHER_NAMES.items() if option in known for other in others}
    if name in meanings:
        return meanings[name]
    longer = [option for option in known if option.startswith(name)]
    if len(longer) == 1:
        return longer[0]
    close = difflib.get_close_matches(name, meanings, n=1, cutoff=LIKENESS)
    return meanings[close[0]] if close else None
