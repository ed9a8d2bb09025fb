from nce_lm.pipelines.filter.preview import preview as preview  # TEMPORARY
