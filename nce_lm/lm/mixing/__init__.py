"""Makes a mixture of trained models, which is what `nce-lm interpolate` does.

A mixture's probability is the weighted mean of its members'. `backends/mixture` computes it.

    interpolation.py   the steps of the command; start here
    members.py         opens and loads the models that the user has named
    compatibility.py   checks that they all cut a line into the same tokens
    weights.py         fits their weights to held-out text, or checks those that the user gave
    storing.py         writes the mixture's folder, with a copy of each member
"""
