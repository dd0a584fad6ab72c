"""Users' files and column layouts, read into datasets in TRL's shapes.

**Prompts.** Without a `prompt`, messages split after the turns that the answers share, and strings where
`trl.extract_prompt` splits them. Strings with no common start are refused, and so are strings beside another column of
text: map that as `prompt`, or to None. Answers that are whole conversations lose the turns that repeat the prompt. A
conversation beside a string `prompt` replaces it if it repeats and extends it, and is refused if they disagree. A last
assistant turn is dropped if it is one of the answers. In ms-swift's layout, all that follows the last user turn is
`chosen`.

**Passages.** Unless the prompt holds them already, `context` goes before the last question, and `input` after it. A
`context` of messages, or a `history`, gives the earlier turns, and `system` or `system_prompt` the system message.

**Scores.** A list in Alpaca's `output` gives pairs if every list has two items, and scores otherwise. Nested scores are
read from `completions`, `responses`, `outputs`, `answers` or `candidates`, under the key `score`, `overall_score`,
`rating`, `reward` or `rank`; for another, pass `columns={"scores": "completions.KEY"}`. A completion with a null score
is dropped and counted. The names of a `ClassLabel` count before its indices. A `weight` is at least 0, and null means
1.

**Grouping.** Flat rows with the same `prompt`, `tools` and `chat_template_kwargs` become one row, and their weights
must agree. A column that varies within a group becomes a list. A first rank that recurs after a worse one is refused,
as it may start a second ranking: write each as `completions` and `ranks`.

**Two answers.** In an Arena battle of several turns, an answer is the rest of its conversation. WebGPT's quotes are
left out. Columns such as `answer_0` and `answer_1`, or `output1` and `output2`, are found beside a winner or two
scores. A number whose meaning is in doubt, such as a `label` of 1, is refused until a key of `columns` says it.

**Tables.** The header is the first of the top 100 lines with two known names; lines above it, blank rows and repeats of
it are skipped. Every row needs all its cells. Only scores, ranks, weights and log-probabilities are numbers, and
`1,234` is refused unless the file shows that its comma is decimal. Messages and lists are JSON, or as pandas and
`Dataset.to_csv` write them. An empty completion needs JSON or Parquet. In a TSV with one row a line, quotes are text
unless they all enclose whole cells. In Excel, a date, an error or a number such as `5%` in a text column is refused,
and a merged cell counts in each of its rows.

**Files.** pandas' JSON may have the default `orient`, or `split`, `index` or `table`. `valid`, `val` and `dev` also
mean the validation split, and `eval` the test split. Several files of one split must be numbered parts, and `split` may
also be a file's name. `encoding` holds for every file without a byte-order mark. A paragraph of a .txt file also ends
at the first line break after 65,536 characters. CSV and TSV files on the Hub are downloaded whole and read by these
rules. Values of irregular structure are stored as `datasets.Json`, whose decoder may change a float's last digit.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_optim.data.load import load_feedback

__all__ = ["load_feedback"]


def __getattr__(name: str) -> Any:
    """Whoever only reads a table through this package need not wait for `datasets` to load."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.load"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
