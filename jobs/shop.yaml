# Your own environment, in a file beside the job: a Dict observation, an action mask, and a number in info.
env: shop.py:Shop
env_kwargs: {shelf: 15}
stop: {steps: 2e5}
