# The default run shows every stage on generated sums. Its "long" model is merely a wordy one.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
short_dataset_name: "generated:problems"
dataset_name: "generated:problems"
output_dir: runs/hybrid_cot

sft_kwargs: {learning_rate: 5.0e-5, max_steps: 3}
num_responses: 3
max_new_tokens: 256
instruction: Answer in one short sentence.
judge: last_number

group_pairs: 2
instance_pairs: 1
learning_rate: 2.0e-6
num_train_epochs: 1
per_device_train_batch_size: 8
activation_checkpointing: false
logging_steps: 1
save_strategy: "no"
