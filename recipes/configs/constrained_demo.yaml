# The default run: learning to answer short questions in a word, while still answering other requests as before.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: "generated:answers"
retained_dataset_name: "generated:requests"
output_dir: runs/constrained

kl_limit: 0.1
max_new_tokens: 16
retained_per_step: 4

use_peft: true
learning_rate: 1.0e-3
max_steps: 12
per_device_train_batch_size: 8
per_device_eval_batch_size: 16
activation_checkpointing: false
eval_on_start: true
logging_steps: 3
save_strategy: "no"
