from nce_lm.pipelines.rescore.tuning import Lists as Lists  # TEMPORARY
