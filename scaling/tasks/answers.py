"""A reply's final answer, in one spelling. It is right if the gold answer is spelled the same.

math-verify reads the formulas. It does not search the reply: it would take the answer to a question that the
model went on to invent, and it finds no words.
"""

import logging
import math
import re
import threading
import unicodedata
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

LONGEST_ANSWER = 300  # characters; a longer one comes from a model that has lost its way

# Finding the answer

HEADING = re.compile(r"(?:^[ \t#*]*(?:Problem|Q)|\bQuestion)(?: ?\d+)?\**:", re.MULTILINE)
STATEMENT = re.compile(
    r"(?P<box>\\(?:boxed|fbox) ?\{)"
    r"|(?:\bthe )?(?:final |correct )?\banswer(?: to (?:the|this|your) \w+)? is\b"
    r"|\bfinal answer\**:"
    # These two also open a chain or a Markdown section, so they count only before something short.
    r"|\banswer\**:(?=\** +[^\s=]+(?: [a-z]+[.*]*)? *$)"
    r"|####(?= *[-$]*[\d,./]*\d(?:%| \w+)?\.? *$)",
    re.IGNORECASE | re.MULTILINE,
)
CLAUSE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:St|Mr|Ms|Dr))\.\**(?: |$)"  # a full stop, but not after an initial or a title
    r"|,? \(?(?:because|since)\b|, as\b| \((?=[a-z]{2}|[^()]*=)"  # a reason or an aside
)


class Statement(NamedTuple):
    start: int
    end: int
    text: str


def statements(reply: str) -> list[Statement]:
    """Every place where `reply` states an answer."""
    found = []
    for mark in STATEMENT.finditer(reply):
        rest = reply[mark.end() : mark.end() + 2 * LONGEST_ANSWER]
        if mark["box"]:
            depths = list(accumulate((c == "{") - (c == "}") for c in rest))
            text = rest[: depths.index(-1)] if -1 in depths else ""
            length = len(text) + 1
        else:
            body = re.sub(r"^(?:[\s:*]|\\\[|\$\$)+", "", rest)
            text = _first_clause(body)
            length = len(rest) - len(body) + len(text)
        found.append(Statement(mark.start(), mark.end() + length, text))
    return found


def before_answer(reply: str) -> str:
    """`reply` up to where it begins to state its final answer, or goes on to another question."""
    if heading := HEADING.search(reply, 1):
        reply = reply[: heading.start()].rstrip()
    if not (found := statements(reply)):
        return reply
    start = min(outer.start for outer in found if outer.end > found[-1].start)  # "The answer is \boxed{"
    return re.sub(r"\\[(\[]$", "", reply[:start].rstrip("\n $*#")).rstrip()


def states_answer(reply: str, question: str) -> bool:
    """Whether the model has begun to state its own answer."""
    return bool(statements(_own_part(reply, question)))


def final_answer(reply: str, question: str, gold: str, direct: bool = False) -> str:
    """Empty if there is none. `gold` says only what to look for: a number, a choice, yes or no, or text."""
    own = _own_part(reply.replace("\r\n", "\n"), question).strip()
    opening, found = _first_clause(own), statements(own)
    wants_number = NUMBER.fullmatch(normalise(gold))
    if wants_number:  # "I hope this answer is helpful" states none
        found = [statement for statement in found if re.search(r"\d", statement.text)] or found
    if direct and NUMBER.match(_plain(opening)):
        stated = opening  # whatever follows was thought after answering
    elif found:
        stated = found[0 if direct else -1].text
        stated = next((box.text for box in statements(stated)), stated)
    elif wants_number:
        return _last_number(own)
    else:
        stated = opening if direct else own.rpartition("\n")[2]

    if len(stated) > LONGEST_ANSWER:
        return ""
    if wants_number:
        return _stated_number(stated)
    if re.fullmatch(r"\(?[A-J]\)?", _plain(gold)):
        return _stated_choice(stated)
    if normalise(gold) in ("yes", "no", "true", "false"):
        return normalise(re.split(r"[,;:.]| - ", stated)[0])
    return normalise(stated)


def _own_part(reply: str, question: str) -> str:
    """Without the examples that the model recited first, and the questions that it went on to."""
    opening, *sections = HEADING.split(reply)
    asked = _words(question)
    for section in sections:
        heard = _words(re.split(r"\n\W*(?:Answer|A|Solution)\W*:", section)[0])
        if heard == asked and (statements(section) or not statements(opening)):
            return section.strip().split("\n", question.count("\n") + 1)[-1] if "\n" in section else ""
    if not sections or statements(opening) or NUMBER.search(opening):
        return opening
    heading, _, rest = sections[0].strip().partition("\n")
    heard = _words(heading)
    if 2 * sum(word in asked for word in heard) > len(heard):  # the question, reworded
        return rest
    # Another question ends with its answer, and what comes after that is the model's own.
    afters = (section[found[0].end :] for section in sections if (found := statements(section)))
    return next(filter(_words, afters), opening)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _first_clause(text: str) -> str:
    return CLAUSE_END.split(text.partition("\n")[0], maxsplit=1)[0]


def _stated_number(stated: str) -> str:
    """The number in "9 * 2 = 18", "18 eggs in 2 days" or "that she makes $18"."""
    text = _plain(LATEX_UNIT.sub("", stated.rpartition("=")[2]))
    if re.search(r"\d.* or -?\d", text):
        return normalise(text)  # two guesses are not an answer
    if (number := NUMBER.match(text)) and WORDS_FOLLOW.match(text, number.end()):
        return _spell_number(number)
    is_prose = WORD.search(text) or re.match(r"[A-Za-z]{2,3} ", text)
    return (is_prose and _last_number(text)) or normalise(text)


def _stated_choice(stated: str) -> str:
    """The letter in "(B) Paris" or "option B", if no other is offered."""
    text = re.sub(r"(?i)^(?:option|choice) ", "", _plain(stated))
    letters = set(re.findall(r"(?<![\w'])([A-J])(?=$|[.,:)]| or | and | [B-J]\b)", text))
    return normalise(letters.pop() if len(letters) == 1 and re.match(r"\(?[A-J]\b", text) else text)


def _last_number(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", _plain(text))
    numbers = list(NUMBER.finditer(text))
    return _spell_number(numbers[-1]) if numbers and len(numbers[-1][0]) <= LONGEST_ANSWER else ""


# Spelling it

DIGITS = r"(?:\d{1,3}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)|\d+)"
NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<minus>-))?[€£¥₹]?(?:(?<!\d)(?P<whole>\d+) (?=\d+/[1-9]))?"
    rf"(?P<top>(?:{DIGITS}(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{{1,3}}(?!\d))?)"
    r"(?: ?/ ?(?P<bottom>[1-9]\d*))?(?: (?P<scale>thousand|million|billion)\b)?",
    re.IGNORECASE,
)
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
SMALL_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
# What may follow a number without changing it. A single letter is a variable, and "2 pi" is not 2.
UNIT = re.compile(
    r"(?:[%°€£]|[ckm]m|[km]g|ml|mph)?(?: (?!(?:pi|[ap]m|[AP]M)\b)[^\W\d]{2,})*(?:/[a-z]+|(?<=[mt])\^[23])?"
)
LATEX_UNIT = re.compile(
    r"(?<=[\d}]) *\\(?:text|mbox)\{ (?!thousand|[mb]illion|[ap]m)[a-z ]+\}(?:\^[23])?[$.]*$"
)
WORDS_FOLLOW = re.compile(
    r"%?,? (?!pi\b|sqrt|times|plus|minus)[^\W\d]{2}| \(.*\)$| [gmhsL]$| [ap]\.m|/[a-z]{2}"
)
WORD = re.compile(r"(?<![\\{a-zA-Z])(?!sqrt|sin|cos|tan|log)[a-zA-Z]{4,}")
# Working out "123 * 456" is the model's job: it would score by repeating the question.
UNFINISHED = re.compile(
    r"[-\d.,( ]*[\d)] *(?:[-+*]|\\times|\\cdot|\\div)(?:[-+*/\d.,() ]|\\times|\\cdot|\\div)+"
)
MATH = re.compile(r"[\d\\^=<>]|\b[a-z] ?[-+/] ?[a-z]\b|^-")
LABEL = re.compile(
    r"\d:\d\d|\d-\d\d?-\d|\d/\d\d?/\d|(?i:\d ?[ap]m\b)|^(?:[A-Za-z]+\d+)+[A-Za-z]*$"
)  # 3:30, H2O


@lru_cache(maxsize=1 << 16)
def normalise(answer: str) -> str:
    """One spelling for equal answers: an integer or a reduced fraction, a formula, or lower-case words."""
    if len(answer) > LONGEST_ANSWER:
        return ""
    text = _plain(LATEX_UNIT.sub("", answer))
    if (number := NUMBER.match(text)) and UNIT.fullmatch(text, number.end()):
        return _spell_number(number)
    if MATH.search(text) and not (WORD.search(text) or LABEL.search(text)):
        return ("" if UNFINISHED.fullmatch(text) else _spell_formula(text)) or text.replace(" ", "")
    words = " ".join(re.findall(r"-?\d(?:[\d.]*\d)?|\w+|[+#/<>=^]", text.casefold()))
    words = re.sub(r"^(?:the|an?) (?=[^\W\d]{3})", "", words)
    return str(SMALL_NUMBERS.index(words)) if words in SMALL_NUMBERS else words


def _plain(text: str) -> str:
    """Without the marks of Markdown and LaTeX that change only how it looks."""
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text).replace("²", "^2").replace("³", "^3")
    text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode())
    text = text.translate({0x2212: "-", 0x2013: "-", 0x2044: "/", 0xD7: r"\times ", 0x3C0: r"\pi "})
    text = re.sub(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\{([^{}]*)\}", r" \1", text)
    text = re.sub(r"(?<=[\w)])\*\*(?=[\d(])", "^", text)
    text = re.sub(r"\*\*|`|\\?\$|(?<!\\)\\[()\[\]!,]|\^\{?\\circ\}?", "", text)
    text = text.replace("{,}", ",").replace(r"\%", "%")
    return re.sub(r"[^\S\n]+", " ", text).strip(" \n*_\"'").removesuffix(".").strip(" *_\"'")


def _spell_number(number: re.Match[str]) -> str:
    value = Fraction(re.sub("[, ]", "", number["top"])) / int(number["bottom"] or 1)
    scale = SCALES.get((number["scale"] or "").casefold(), 1) * (-1 if number["minus"] else 1)
    return str((int(number["whole"] or 0) + value) * scale)


# Formulas. Limits on size give the same verdict on every machine, which a limit on time does not.

DEEPEST_FORMULA = 4  # brackets
HEAVIEST_FORMULA = 5_000  # see `_weight`
LAST_RESORT_SECONDS = 5
# What the parser itself would take too long over, or work out at any size.
TOO_HARD = re.compile(
    r"\\(?:[dt]?binom|choose|gcd|lcm|[gG]amma ?[(\\]|sum|prod|int|lim|det|operatorname)"
    r"|\^[{(][^})]*(?:[\^!]|\d{4})|\^-?\d{4}|\^\w+\^|\d{4}!|!\)?!|\d[eE][-+]?\d{4}|matrix\} ?\^"
    r"|(?:\|[^|]*){5}|[-+]{3}"
)


def _spell_formula(latex: str) -> str:
    """Empty if it cannot be read, or is too large to work out."""
    depth = max(accumulate((c in "({[") - (c in ")}]") for c in latex))
    if depth > DEEPEST_FORMULA or TOO_HARD.search(latex):
        return ""
    # Imported late: it takes half a second, and most tasks have no formula.
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    logging.getLogger("math_verify.parser").setLevel(logging.ERROR)  # it warns that the timeout is ours
    # With `units`, it would read 3m and 3t as 3.
    cleaning = LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
    )
    has_alarm = threading.current_thread() is threading.main_thread()

    @timeout(LAST_RESORT_SECONDS if has_alarm else None)
    def spell() -> str:
        config = [LatexExtractionConfig(normalization_config=cleaning, boxed_match_priority=0)]
        found = parse(rf"\boxed{{{latex}}}", config, "no_fallback", "first_match", parsing_timeout=0)
        return _spell_tree(found[0]) if found else ""

    try:
        return spell()
    except (Exception, TimeoutException):  # SymPy has many ways to refuse nonsense
        return ""


def _spell_tree(tree: Any) -> str:
    import sympy

    if isinstance(tree, sympy.MatrixBase):
        return f"[{'; '.join(', '.join(map(_spell_tree, row)) for row in tree.tolist())}]"
    if isinstance(tree, sympy.Equality) and tree.lhs.is_Symbol and not tree.rhs.free_symbols:
        return _spell_tree(tree.rhs)  # x = 5
    if isinstance(tree, sympy.Interval):  # which is also how the point (1, 2) is read
        left, right = "(" if tree.left_open else "[", ")" if tree.right_open else "]"
        return f"{left}{_spell_tree(tree.start)}, {_spell_tree(tree.end)}{right}"
    if isinstance(tree, sympy.FiniteSet | sympy.Union | sympy.And):
        return f"{{{', '.join(sorted(map(_spell_tree, tree.args)))}}}"
    if isinstance(tree, sympy.Tuple):
        return f"({', '.join(map(_spell_tree, tree.args))})"
    if hasattr(tree, "rel_op"):
        tree = tree.reversed if tree.rel_op in (">", ">=") else tree
        return f"{_spell_tree(tree.lhs)} {tree.rel_op} {_spell_tree(tree.rhs)}"
    if _weight(tree) > HEAVIEST_FORMULA:
        raise OverflowError
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in tree.atoms(sympy.Float)}
    exact |= {symbol: sympy.I for symbol in tree.free_symbols if str(symbol) == "i"}
    return str(sympy.expand(sympy.radsimp(tree.xreplace(exact).doit(), symbolic=False)))


def _weight(tree: Any) -> float:
    """Roughly bounds the digits and the terms that working `tree` out can give."""
    import sympy

    weights = [_weight(part) for part in tree.args]
    if max(weights, default=0) > HEAVIEST_FORMULA:
        return math.inf
    if tree.is_Pow or isinstance(tree, sympy.exp):
        base, exponent = tree.as_base_exp()
        return _size(exponent) if base.is_Atom else (2 * _weight(base)) ** min(_size(exponent), 20)
    if isinstance(tree, sympy.factorial):
        return 10 * _size(tree.args[0])
    return math.prod(weights) if tree.is_Mul else sum(weights) or 1


def _size(tree: Any) -> float:
    return max(1.0, abs(complex(tree.subs(dict.fromkeys(tree.free_symbols, 1)))))
