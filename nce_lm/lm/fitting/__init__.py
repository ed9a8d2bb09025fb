"""The small parts of a language model that are fitted once its network has been trained.

None of them changes the network, and none needs torch. Each module can be read alone.

    gate.py              the gate's correction, fitted to held-out text
    quick_validation.py  fits that correction, and estimates the perplexity that results
    log_z_head.py        the ln Z head, which spares scoring the sum over the whole vocabulary
    interpolation.py     the mixture weights of several models
"""
