"""Rank models by the equilibrium of their win rates against each other.

python recipes/rank_models.py    # generated matches, into runs/rank_models
python recipes/rank_models.py --dataset_name matches.csv
python recipes/rank_models.py --dataset_name matrix.xlsx --cells percents
"""

from hf_optim.scripts import launch
from hf_optim.tasks.model_ranking import main

if __name__ == "__main__":
    launch(main)
