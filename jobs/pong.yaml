# Atari from pixels; needs the atari extra.
env: ALE/Pong-v5
algorithm: a3c-ppo
# Half the usual side still shows the ball, and takes a sixth of the arithmetic.
env_kwargs: {img_height: 44, img_width: 44}
network: {hidden: [256]}
learning_rate: 7e-4
epochs: 3
clip: 0.15
entropy_weight: 0.01
stop: {return: 18, steps: 2e7}
