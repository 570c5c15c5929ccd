"""Two attributes of a first name, for names.csv. A swap of one should leave the other alone."""

from subspan import named


def program(row):
    gender = named("gender", row["gender"])
    language = named("language", row["language"])
    if row["question"] == "pronoun":
        return "she" if gender == "female" else "he"
    return language
