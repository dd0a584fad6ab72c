# GLUE's RTE. Its test split has no labels, so the validation split is held out.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: nyu-mll/glue
dataset_config: rte
dataset_test_split: validation
template: rte
output_dir: runs/pazo-rte

max_steps: 2000
per_device_eval_batch_size: 16
eval_on_start: true
logging_steps: 50
save_total_limit: 1
