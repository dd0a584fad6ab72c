# The default run: a small generated mixture of pairs, binary labels and ratings from 1 to 10.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: "generated:mixed"
output_dir: runs/pro

learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 1
per_device_train_batch_size: 8
per_device_eval_batch_size: 16
activation_checkpointing: false
logging_steps: 3
save_strategy: "no"
