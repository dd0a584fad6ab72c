"""What the recipes that run in stages share: `hybrid_cot` and `infifpo_pipeline`."""
