"""The small parts of a language model that are fitted while its network is held fixed.

Both training and exports use these modules. None needs torch, and each can be read alone.

    gate.py              the gate's correction, fitted to held-out text
    quick_validation.py  fits that correction, and estimates the perplexity that results
    log_z_head.py        the ln Z head, which spares scoring the sum over the whole vocabulary
"""
