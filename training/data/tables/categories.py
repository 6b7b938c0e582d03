"""Decides whether a column holds categories, text or names, and which spellings are different.

`north` is usually `North` typed carelessly, but `aa` is not `AA`. `NA` usually marks a missing
value, but beside `EU` and `APAC` it is a region. Where the file cannot say, the user is asked.
"""

import re
from collections import Counter
from dataclasses import replace
from string import punctuation

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.cells import Cells, is_missing, value_codes
from keras_lbd.training.data.tables.column_types import FEW_LEVELS
from keras_lbd.training.data.tables.schema import MISSING_WORDS, Column

_STRAY_SHARE = 0.02  # a spelling with fewer of its word's rows than this is a slip
_STRAY_ROWS = 2  # and so is one with this many rows at most
_MANY_CODES = 3
_GENOTYPE = re.compile(r"(([a-z])[/|]?\2 ?)+")  # in lower case: aa, a/a or aabb
_WORD = re.compile(r"([^\W\d_])(?!\1\1)[^\W\d_]{2}|^(no|ok|on|up|ja|si|mr|ms|dr)\.?$")
_INITIALS = ({"m", "f"}, {"y", "n"}, {"t", "f"}, {"x"})
_REGIONS = {"EU", "EMEA", "APAC", "APJ", "LATAM"}
_NORTH_AMERICA = {"US", "USA", "AM", "AMER", "AMS", "NAM", "NOAM", "NORTH AMERICA"}
_CONTINENTS = {"EUROPE", "ASIA"}
_LONGEST_CODE = 5
_WORDS_IN_A_SENTENCE = 5

# These match a header's words, in lower case and with one space between them.
PEOPLE = (
    "customer|cust|client|user|patient|subject|participant|person|individual|member|student|"
    "employee|player|driver|speaker|respondent|household|account|animal|group"
)
THINGS = (
    "shop|store|site|station|school|hospital|clinic|company|firm|farm|device|machine|sensor|"
    "vehicle|engine|unit|batch|product|item|sku|series|seller|vendor|supplier|session|name"
)
_SUFFIX = "( ?(no|nr|num|number|code|key|name|ref))?"
PERSON, THING = (re.compile(f"({nouns}){_SUFFIX}") for nouns in (PEOPLE, THINGS))
_ROLES = (
    "author|agent|assignee|owner|manager|contact|reviewer|sender|recipient|passenger|guest|doctor|"
    "teacher|applicant|candidate|buyer|director|actor|artist|rep|by|physician|nurse|lawyer|tenant|"
    r"borrower|payee|donor|beneficiary|supervisor|requester|reporter|kunde|cliente|\w*holder|"
    r"\w+person"
)
_PERSONAL = re.compile(
    rf"(.* )?(?!subjects?$)({PEOPLE}|{_ROLES})s?( ?names?)?( \d)?|"
    r"(.* )?(first|last|full|sur|given|family|nick|vor|nach) ?name|"
    r"names?|nom|nombre|nome|naam|имя|фио|姓名|名前|氏名|이름"
)
_CONTACT = re.compile(r"(.* )?(address|street|phone|telephone|mobile|iban)( line)?( ?\d)?")
_PROSE = re.compile(
    "title|subject|head|text|message|summary|descr|comment|note|review|query|question|product|item|"
    "job|position|role|occupation|topic|reason"
)

_UNSPACED = (  # Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f]"
)
_CHARACTERS_IN_A_WORD = 3.5  # more than is true, so that a name of five characters is no phrase
_MIN_WORDS, _MANY_LEVELS, _JUDGED_VALUES, _JUDGED_CHARACTERS = 1.5, 100, 1000, 500
_MAX_NAME_WORDS = 4.5  # on average
# The share of a column of people that have a title or a very common name. A header such as
# `subject` asks for more, as its texts may mention people.
_MIN_NAMED_SHARE, _MIN_NAMED_SHARE_OF_PROSE = 0.15, 0.5
_MAX_CATEGORY_SHARE = 0.4  # of distinct values; among the training rows it is up to 1.25 times that
_NAME = re.compile(
    "mr|mrs|ms|miss|dr|herr|frau|mme|sra|adam|ahmed|aisha|alex|ali|alice|amanda|ana|andrea|"
    "andrew|anna|anne|anthony|antonio|barbara|ben|bob|carlos|carol|charles|chen|chris|christopher"
    "|daniel|david|elena|elizabeth|emily|emma|eric|fatima|francesco|garcia|george|hans|helen|ivan"
    "|james|jan|jane|jean|jennifer|jessica|john|johnson|jones|jose|josé|joseph|juan|julia|karen|"
    "kevin|kim|kumar|laura|lee|li|linda|lisa|liu|lucas|luis|marco|maria|maría|marie|martin|mary|"
    "matthew|michael|michelle|miller|mohamed|mohammed|muhammad|müller|nguyen|olga|olivia|omar|"
    "patel|patricia|paul|peter|pierre|priya|rahul|richard|robert|rodriguez|sara|sarah|sato|singh|"
    "smith|sofia|sophie|steven|susan|thomas|tom|wang|wei|william|williams|yuki|zhang|adams|anderson|"
    "ava|chloe|clark|davis|ethan|fernandez|gonzalez|gupta|hansen|harris|henry|hernandez|isabella|"
    "jackson|khan|kowalski|lewis|liam|lopez|lucia|martinez|mia|moore|murphy|noah|novak|perez|rossi|"
    "sanchez|schmidt|sharma|silva|sophia|tanaka|taylor|thompson|wilson|zoe|александр|анна|елена|"
    "иван|мария|ольга|сергей|محمد|أحمد|علي|فاطمة"
)


def with_levels(cells: Cells, column: Column, forced: str | None, is_target: bool) -> Column:
    """Adds whether letter case counts, and which of the usual missing markers are categories."""
    markers = _marker_levels(cells, forced, is_target)
    column = replace(column, literal_words=tuple(sorted(set(markers.str.lower()))) or None)
    if forced in ("exact", "caseless"):
        return replace(column, keeps_case=forced == "exact" or None)
    return replace(column, keeps_case=_is_case_sensitive(cells, column) or None)


def text_reason(column: Column, values: np.ndarray) -> str | None:
    """Returns why a column of text is no category, if it holds sentences, names or ids."""
    present = values[~is_missing(values)]
    if not len(present):
        return None
    counts = np.bincount(value_codes(present, column))
    if _is_free_text(present, counts, len(values)):
        return "free text"
    if are_mostly_distinct(counts, len(values)):
        return f"an id or a name: {len(counts):,} different values"
    return None


def holds_text(cells: Cells) -> bool:
    """Returns whether a column holds sentences, or many short phrases that share their words.

    Names of people, addresses and codes are neither.
    """
    is_present, header = (cells.labels != "").to_numpy(), header_words(cells.name)
    texts, counts = cells.words[is_present], cells.counts[is_present]
    is_prose = bool(_PROSE.search(header))
    if len(counts) <= 3 or (_CONTACT.fullmatch(header) and not is_prose):
        return False
    judged = np.random.default_rng(0).permutation(len(texts))[:_JUDGED_VALUES]
    sample = [text[:_JUDGED_CHARACTERS] for text in texts.iloc[judged]]
    words, are_distinct = _words_of(sample), are_mostly_distinct(counts, len(cells.table))
    length = np.mean([len(each) for each in words])
    length -= np.mean([len(re.findall(_UNSPACED, x)) for x in sample]) * (
        1 - 1 / _CHARACTERS_IN_A_WORD
    )
    if length < _MIN_WORDS or _are_people(sample, words, length, header, are_distinct):
        return False
    are_messages = is_prose and len(counts) > 2 * FEW_LEVELS and not cells.is_categorical
    if length >= _WORDS_IN_A_SENTENCE and (
        are_messages or _are_often_new(counts, len(cells.table))
    ):
        return True
    # Shops and products that repeat stay categories, since the rows may be split by them.
    is_category = cells.is_categorical or len(counts) <= _MANY_LEVELS or THING.fullmatch(header)
    if is_category and not are_distinct and len(counts) <= _MAX_CATEGORY_SHARE * counts.sum():
        return False
    phrases = {tuple(map(str.lower, each)) for each in words}
    uses = Counter(word for phrase in phrases for word in set(phrase))
    shared = np.mean([any(uses[word] > 1 for word in phrase) for phrase in phrases])
    # In "North store 12" and "North store 13", only a code differs.
    return bool(len(phrases) > max(len(words) / 4, FEW_LEVELS) and shared >= 0.5)


def header_words(name: str) -> str:
    """Returns a header's words in lower case, such as `customer id` for `customerID`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name))).lower()


def _words_of(texts: list[str]) -> list[list[str]]:
    """Returns each text's words. Codes such as `E11` count too, if texts share several each."""
    words = list(map(_words_in, texts))
    if np.mean(list(map(len, words))) >= _WORDS_IN_A_SENTENCE:
        return words
    tokens = [re.findall(r"(?<![^\s,;|])[^\W\d]\w*(?![^\s,;|])", text) for text in texts]
    uses = Counter(token for each in tokens for token in set(each))
    shared = [[token for token in each if uses[token] > 1] for each in tokens]
    return shared if np.mean(list(map(len, shared))) >= _WORDS_IN_A_SENTENCE else words


def _words_in(text: str) -> list[str]:
    """Returns the words, without codes and addresses. In Chinese, say, each character is one."""
    parts = re.split(r"[\s,;|]+", re.sub(f"({_UNSPACED})", r" \1 ", text))
    words = (part.strip(punctuation) for part in parts if not re.search(r"[\d@_]|://", part))
    return [word for word in words if any(map(str.isalpha, word)) or re.match(_UNSPACED, word)]


def _are_people(
    texts: list[str], words: list[list[str]], length: float, header: str, are_distinct: bool
) -> bool:
    """Returns whether phrases of that mean length are names, by their header, words or capitals."""
    capitals = np.array([sum(x[0].isupper() for x in each) > 0.6 * len(each) for each in words])
    is_short, is_prose = length < _MAX_NAME_WORDS, bool(_PROSE.search(header))
    if _PERSONAL.fullmatch(header) and (is_short or capitals.mean() > 0.9):
        return True
    if length >= _WORDS_IN_A_SENTENCE + 1:
        return False
    # As in "Ada Okafor <ada@example.com>" and "Ada N. Okafor".
    are_marked = [bool(re.search(r"\w@\w|\w [A-Z]\. [A-Z]", text)) for text in texts]
    if is_short and not is_prose and np.mean(are_marked) > 0.5:
        return True
    named = np.mean([any(_NAME.fullmatch(word.lower()) for word in each) for each in words])
    lengths = np.array(list(map(len, words)))
    is_named = named >= (_MIN_NAMED_SHARE_OF_PROSE if is_prose else _MIN_NAMED_SHARE)
    if is_named and (capitals.mean() > 0.5 or lengths.mean() <= 3):
        return True
    are_pairs = np.mean(capitals & (lengths <= 3)) >= 0.9 and np.median(lengths) == 2
    return bool(are_pairs and are_distinct and not is_prose)


def are_mostly_distinct(counts: np.ndarray, rows: int) -> bool:
    """Returns whether values with these counts repeat too rarely to be categories."""
    return len(counts) > counts.sum() / 2 and (len(counts) > FEW_LEVELS or len(counts) == rows)


def _is_free_text(present: np.ndarray, counts: np.ndarray, rows: int) -> bool:
    """Returns whether the values are sentences that many rows write anew, or occasional remarks."""
    words = np.mean([len(text.split()) for text in present[:1000]])
    return bool(len(counts) > 3 and words >= _WORDS_IN_A_SENTENCE and _are_often_new(counts, rows))


def _are_often_new(counts: np.ndarray, rows: int) -> bool:
    once = np.count_nonzero(counts == 1)
    are_remarks = counts.sum() < rows / 2 and once >= len(counts) / 4
    return bool(are_remarks or (once >= counts.sum() / 4 and len(counts) > FEW_LEVELS))


def _is_case_sensitive(cells: Cells, column: Column) -> bool:
    """Returns whether values that differ only in letter case are different categories."""
    labels = cells.levels(column)
    rows = pd.Series(cells.counts).groupby(labels.to_numpy()).sum().drop("", errors="ignore")
    folded = rows.index.map(str.lower)
    if not folded.has_duplicates:
        return False
    if cells.is_categorical:
        return True
    is_common = (rows > _STRAY_ROWS) & (rows > _STRAY_SHARE * rows.groupby(folded).transform("sum"))
    common = rows.index[is_common].to_series()
    twins = common[common.map(str.lower).duplicated(keep=False)]
    words = set(twins.map(str.lower))
    if all(map(_GENOTYPE.fullmatch, folded)) and folded.nunique() == 1:
        return True
    # Careless typing gives dce, Dce and DCE, but not both DCe and DcE.
    odd = [x.lower() for x in twins if len(x) <= 3 and x not in (x.lower(), x.title(), x.upper())]
    if not words or (len(set(odd)) == len(odd) and _are_typed_carelessly(words, set(folded))):
        return False
    first = [twin for twin in twins if twin.lower() == min(words)]
    cells.refuse(
        labels == first[0],
        f"differs only in letter case from {first[1]!r}, and both are common. If they are "
        f"different, pass --type '{cells.name}=exact'. If they are the same, pass --type "
        f"'{cells.name}=caseless'.",
    )
    return False


def _are_typed_carelessly(twins: set[str], levels: set[str]) -> bool:
    """Returns whether these values, each common in several cases, are words or everyday codes."""
    plain = [twin for twin in twins if not _GENOTYPE.fullmatch(twin)]
    if any(map(_WORD.search, plain)) or any(levels <= initials for initials in _INITIALS):
        return True
    # Several pairs such as NY and ny are no coincidence. Single letters often do differ by case.
    return sum(len(twin) > 1 for twin in plain) >= _MANY_CODES


def _marker_levels(cells: Cells, forced: str | None, is_target: bool) -> pd.Series:
    """Returns the values such as NA that name a category here, and so are not missing."""
    written = cells.levels(Column(cells.name, "category", literal_words=MISSING_WORDS))
    is_marker = (written != "") & written.str.lower().isin(MISSING_WORDS)
    markers, others = written[is_marker], written[(written != "") & ~is_marker]
    if forced == "exact" or markers.empty:
        return markers
    if cells.has_own_gaps:
        are_numbers = pd.to_numeric(others, errors="coerce").notna().all()
        return markers[:0] if are_numbers and not cells.is_categorical else markers
    codes = set(others.str.upper())
    if "NA" in set(markers) and codes & _REGIONS and not codes & _NORTH_AMERICA:
        return markers[markers == "NA"]
    for marker in markers[markers.str.lower() == "na"]:
        # An input's gaps are a level too, so the answer matters only beside empty cells.
        matters = is_target or ((cells.words == "").any() and not _marks_gaps_elsewhere(cells))
        if _could_be_a_code(marker, others) and matters:
            cells.refuse(
                written == marker,
                "could be a category or a missing value. If it is a category, pass --type "
                f"'{cells.name}=exact'. If it is missing, pass --missing {marker}.",
            )
    return markers[:0]


def _could_be_a_code(marker: str, others: pd.Series) -> bool:
    """Returns whether the other values are like it: US for NA, Mg for Na, or continents."""
    codes = set(others.str.upper())
    if codes & _CONTINENTS and not codes & _NORTH_AMERICA:
        return True
    shape = "".join("[A-Z]" if letter.isupper() else "[a-z]" for letter in marker)
    is_alike = others.str.fullmatch(shape) & ~others.str.lower().isin(["no", "ok", "on", "up"])
    return bool(is_alike.any() and others.str.len().max() <= _LONGEST_CODE)


def _marks_gaps_elsewhere(cells: Cells) -> bool:
    """Returns whether NA stands among the numbers of another column."""
    for position in range(len(cells.table.names)):
        other = replace(cells, position=position).sample()
        if not other.is_numeric and (other.words.str.lower() == "na").any():
            filled = other.texts[other.texts != ""]
            if len(filled) and np.all(filled.str.fullmatch(r"[-+\d.,]+")):
                return True
    return False
