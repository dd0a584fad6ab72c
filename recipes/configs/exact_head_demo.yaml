# The default run: telling generated reviews apart.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
dataset_name: "generated:reviews"
output_dir: runs/exact_head

num_train_epochs: 2
learning_rate: 5.0e-5
per_device_train_batch_size: 16
per_device_eval_batch_size: 64
eval_on_start: true
logging_strategy: epoch
save_strategy: epoch
save_total_limit: 1
