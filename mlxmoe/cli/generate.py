"""Answer a prompt, or a file of them."""

import argparse
import json
import sys

import mlxmoe
from mlxmoe.cli import flags, ranks
from mlxmoe.cli.generate_many import answer_all, as_result
from mlxmoe.cli.prompt_files import add_format_flag, read_prompts
from mlxmoe.errors import OptionError
from mlxmoe.options import GenerationOptions
from mlxmoe.piped import with_piped_text
from mlxmoe.progress import TerminalReport
from mlxmoe.sizes import format_size
from mlxmoe.stats import Completion, Stats


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="?", metavar="PROMPT", help="the same as --prompt")
    parser.add_argument("--prompt", "-p", help="the user's message, which follows any piped text")
    parser.add_argument("--prompt-file", metavar="FILE", help="the user's message, from a file")
    parser.add_argument("--prompts", metavar="FILE", help="many, as lines, JSON Lines or CSV; - reads standard input")
    add_format_flag(parser)
    flags.add_load_flags(parser)
    flags.add_flags(parser, GenerationOptions)


def _prompt(arguments: argparse.Namespace) -> str:
    given = [source for source in (arguments.text, arguments.prompt, arguments.prompt_file) if source is not None]
    if len(given) > 1:
        raise OptionError("The prompt was given twice. Put it in quotes, once.")
    if arguments.prompt_file is not None:
        text = flags.read_text(arguments.prompt_file, "the prompt")
        if not text:
            raise OptionError(f"There is no prompt: {arguments.prompt_file} is empty. Give one with --prompt.")
        return text if arguments.prompt_file == "/dev/stdin" else with_piped_text(text, flags.MAX_BYTES)
    if given and given != ["-"]:
        return with_piped_text(given[0], flags.MAX_BYTES)
    if not given and sys.stdin.isatty():
        raise OptionError("There is no prompt. Give one with --prompt, or on standard input.")
    text = flags.read_text(None, "the prompt")
    if not text:
        raise OptionError("There is no prompt: standard input is empty. Give one with --prompt.")
    return text


def run(arguments: argparse.Namespace) -> int:
    options = flags.given(arguments, GenerationOptions)
    GenerationOptions.from_keywords(options)  # before a download, rather than after
    if arguments.prompts is not None and {arguments.text, arguments.prompt, arguments.prompt_file} != {None}:
        raise OptionError("Give either one prompt or --prompts, not both.")
    if arguments.prompts_format and arguments.prompts is None:
        raise OptionError("--prompts-format needs --prompts. For a chat template, give --prompt-format.")
    prompt = (
        _prompt(arguments) if arguments.prompts is None else read_prompts(arguments.prompts, arguments.prompts_format)
    )
    source, load_options = flags.model_and_options(arguments)
    with TerminalReport() as report, mlxmoe.load(source, on_progress=report, **load_options) as model:
        if not (arguments.raw or arguments.prompt_format or model.tokenizer.has_chat_template):
            report(
                mlxmoe.Progress("note", "This model has no chat template, so it continues the prompt as plain text.")
            )
        if isinstance(prompt, list):
            return answer_all(model, prompt, options, arguments.json)
        chunks = []
        for chunk in mlxmoe.stream_generate(model, prompt, on_progress=report, **options):
            if arguments.json:
                chunks.append(chunk)
            else:
                print(chunk.text, end="", flush=True)
    if arguments.json:
        print(json.dumps(as_result(Completion.of(chunks, chunk.stats))))
    else:
        print(flush=True)
        print(_summary(chunk.stats, chunk.finish_reason), *ranks.summary(chunk.stats), sep="\n", file=sys.stderr)
    return 0


def _summary(stats: Stats, finish_reason: str | None) -> str:
    parts = [
        f"prompt: {stats.prompt_tokens} tokens at {stats.prefill_tok_s:.1f} tok/s",
        f"reply: {stats.generated_tokens} tokens at {stats.decode_tok_s:.1f} tok/s",
        f"peak memory: {format_size(stats.peak_memory_bytes)}",
    ]
    if stats.expert_misses:
        share = stats.resident_hits / (stats.expert_hits + stats.expert_misses)
        parts.append(f"experts: {share:.0%} in memory, {format_size(stats.bytes_read)} read")
    if finish_reason == "length":
        is_full = stats.prompt_tokens + stats.generated_tokens >= stats.context_limit
        parts.append("cut short: the context is full" if is_full else "cut short by --max-tokens")
    return "; ".join(parts)
