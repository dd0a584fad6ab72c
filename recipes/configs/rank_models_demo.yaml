# The default run: generated matches between six models, of which three beat each other in a cycle.
dataset_name: "generated:matches"
