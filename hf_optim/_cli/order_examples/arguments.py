"""The flags of `order_examples`."""

from dataclasses import dataclass, field

from hf_optim._cli.common.templates import ClassificationArguments
from hf_optim._fields import option
from hf_optim._options import COUNT, WHOLE, optional

DEFAULT_FEWSHOT = 8


@dataclass
class OrderArguments(ClassificationArguments):
    # Nothing is trained, so these two are no flags here.
    merge_adapter: bool = field(default=False, init=False)
    ignore_bias_buffers: bool = field(default=False, init=False)
    model_name_or_path: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "A causal language model.")
    dtype: str | None = option(None, "The dtype to load it in.")
    trust_remote_code: bool = option(False, "Run the code that comes with the model.")
    output_dir: str = option("runs/order_examples", "The folder that gets the ordered examples and the results.")
    overwrite_output_dir: bool = option(False, "Replace another run's results there.")
    examples: str | None = option(None, "A file of your own examples, in their present order.")
    num_fewshot: int | None = option(
        None, f"Without `examples`: how many to draw from the data; {DEFAULT_FEWSHOT} if unset."
    )
    separator: str = option("\n\n", "What follows each example in a plain-text prompt.")
    search_rows: int = option(64, "The rows whose loss the search lowers.")
    held_out_rows: int = option(256, "The rows that judge the result, from the held-out data if there is any.")
    max_evaluations: int = option(200, "The most orders to try.")
    random_orders: int = option(5, "How many random orders to measure beside the result.")
    batch_size: int = option(32, "Rows in a call to the model. They share one pass over the examples.")
    cache_dir: str | None = option(None, "Where scores are kept, so that a killed run goes on.")
    seed: int = option(0, "For the choice of rows and for the search.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("search_rows", "held_out_rows", "max_evaluations", "batch_size"):
            COUNT.check(name, getattr(self, name))
        for name in ("random_orders", "seed"):
            WHOLE.check(name, getattr(self, name))
        optional(COUNT).check("num_fewshot", self.num_fewshot)
        if self.examples and self.num_fewshot:
            raise ValueError("All rows of `examples` are used, so remove `num_fewshot`.")
        self.refuse_streaming("Rows are drawn from all of the data")
