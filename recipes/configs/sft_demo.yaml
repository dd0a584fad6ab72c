# The default run: learning to answer short generated questions in a word.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: "generated:answers"
output_dir: runs/sft

learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.1
max_steps: 12
per_device_train_batch_size: 8
per_device_eval_batch_size: 16
activation_checkpointing: false
eval_on_start: true
logging_steps: 3
save_strategy: "no"
