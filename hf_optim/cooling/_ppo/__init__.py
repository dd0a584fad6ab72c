"""Policies trained by Stable-Baselines3's PPO."""
