"""`hf-optim inspect`: what a feedback file was understood to hold."""

from hf_optim.scripts.arguments import add_data_flags, command_parser, reading_options
from hf_optim.tasks import inspect_feedback


def main(argv: list[str]) -> None:
    parser = command_parser("inspect")
    parser.add_argument("file", help="anything that load_feedback reads, or a demo's data such as generated:mixed")
    parser.add_argument(
        "--model_name_or_path",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="whose tokenizer and chat template to use; no weights are loaded (default: %(default)s)",
    )
    parser.add_argument("--max_length", type=int, default=1024, help="in tokens, as in training (default: %(default)s)")
    parser.add_argument("--row", type=int, default=0, help="the row to render, counted from 0")
    parser.add_argument("--sample", type=int, default=5000, help="tokenise at most so many rows, evenly spaced")
    add_data_flags(parser)
    options = parser.parse_args(argv)
    summary = inspect_feedback(
        options.file,
        options.model_name_or_path,
        max_length=options.max_length,
        row=options.row,
        sample=options.sample,
        dataset_kwargs=reading_options(options),
    )
    print(summary)
