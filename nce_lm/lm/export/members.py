"""The single models that an export is made from."""

from nce_lm.base.errors import ConfigError
from nce_lm.lm.model import KenlmModel, LanguageModel, Mixture, ScoringModel, language_models_in


def exportable_members(model: ScoringModel) -> list[LanguageModel]:
    """Return a single model itself, or a mixture's members. Refuse a member that is KenLM's."""
    if isinstance(model, Mixture):
        for member, entry in zip(model.members, model.source.manifest["parts"], strict=True):
            if isinstance(member.model, KenlmModel):
                raise ConfigError(
                    f"{model.source.path} cannot be exported, since only KenLM reads its part "
                    f"{entry['source']}. Copy the folder, which holds all that the mixture needs."
                )
    return language_models_in(model)
