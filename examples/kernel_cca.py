"""A link that CCA cannot see: y = x² + noise."""

import numpy as np

import streamcca as sc

random = np.random.default_rng(0)
x = random.standard_normal((200_000, 1))
y = x**2 + 0.1 * random.standard_normal(x.shape)
training, held_out = slice(190_000), slice(190_000, None)

for model in (sc.CCA(1), sc.KernelCCA(1)):
    score = model.fit(x[training], y[training]).score(x[held_out], y[held_out])
    print(f"{type(model).__name__}: held-out correlation {abs(score):.2f}")
sc.plot.scores(model, x[held_out], y[held_out], color=x[held_out, 0]).figure.savefig("kernel.png")
