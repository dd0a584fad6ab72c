# The default run: telling generated reviews apart, with SST-2's prompt.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: "generated:reviews"
template: sst2
output_dir: runs/pazo

max_steps: 30
per_device_eval_batch_size: 16
eval_on_start: true
logging_steps: 5
save_strategy: "no"
