"""The matched set in Python, mathematical notation and structured records."""

from llm_bridge.matched.wording import Form

CODE = Form(
    frames=(
        "a = {a}\nb = {b}\nprint({slot})\n# Output:",
        "a, b = {a}, {b}\nprint({slot})  # prints",
        "a = {a}; b = {b}\nprint({slot})  # This shows",
    ),
    phrases={
        "sum": ("sum([a, b])", "sum((b, a))", "sum({a, b})"),
        "difference": ("a - b", "abs(a - b)", "a-b"),
        "product": ("a * b", "b * a", "int(a * b)"),
        "remainder": ("a % b", "int(a % b)", "a%b"),
        "larger": ("max(a, b)", "max([b, a])", "max(b, a)"),
        "smaller": ("min(a, b)", "min([b, a])", "min(b, a)"),
        "concatenation": ('f"{a}{b}"', 'a, b, sep=""', "str(a) + str(b)"),
        "successor": ("a + 1", "1 + a", "int(a + 1)"),
        "predecessor": ("a - 1", "int(a - 1)", "a-1"),
        "ten_more": ("a + 10", "10 + a", "int(a + 10)"),
        "double": ("a * 2", "int(2 * a)", "int(a * 2)"),
        "triple": ("a * 3", "3 * a", "int(a * 3)"),
        "tenfold": ("a * 10", "10 * a", "int(a * 10)"),
        "half": ("a // 2", "int(a / 2)", "round(a / 2)"),
        "square": ("b ** 2", "pow(b, 2)", "int(b ** 2)"),
        "cube": ("b ** 3", "pow(b, 3)", "int(b ** 3)"),
    },
)

MATHS = Form(
    frames=(
        "x = {a}, y = {b} ⇒ {slot} =",
        "(x, y) = ({a}, {b}), z = {slot} ∴ z =",
        "g(x, y) := {slot}, g({a}, {b}) =",
    ),
    phrases={
        "sum": ("x + y", "y + x", "∑{x, y}"),
        "difference": ("x − y", "|y − x|", "−(y − x)"),
        "product": ("x × y", "y · x", "∏{x, y}"),
        "remainder": ("x mod y", "x − y⌊x ÷ y⌋", "(x mod y)"),
        "larger": ("x ∨ y", "sup{x, y}", "y ∨ x"),
        "smaller": ("x ∧ y", "inf{x, y}", "y ∧ x"),
        "concatenation": ("x ∥ y", "x⌢y", "(x ∥ y)"),
        "successor": ("S(x)", "x⁺", "⌈x + ½⌉"),
        "predecessor": ("S⁻¹(x)", "x⁻", "⌊x − ½⌋"),
        "ten_more": ("S¹⁰(x)", "x − (−5 − 5)", "S⁵(S⁵(x))"),
        "double": ("x + x", "x − (−x)", "∑(x, x)"),
        "triple": ("x + x + x", "4x − x", "∑(x, x, x)"),
        "tenfold": ("5x + 5x", "x · 5 · 2", "9x + x"),
        "half": ("½ · x", "x − ½x", "½ × x"),
        "square": ("y²", "y · y", "(y × y)"),
        "cube": ("y³", "y · y · y", "y × y × y"),
    },
)

STRUCTURED = Form(
    frames=(
        "Input: P = {a}, Q = {b}\nTask: {slot}\nOutput:",
        "P: {a}\nQ: {b}\noperation: {slot}\nresult:",
        "- Data: P={a} | Q={b}\n- Rule: {slot}\n- Final value:",
    ),
    phrases={
        "sum": ("add P and Q", "add Q to P", "compute the addition P, Q"),
        "difference": ("subtract Q from P", "take Q away from P", "deduct Q from P"),
        "product": ("multiply P and Q", "multiply Q by P", "multiplication of P and Q"),
        "remainder": ("remainder P/Q", "P/Q, remainder", "remainder of P by Q"),
        "larger": ("keep the greatest", "pick the top", "greatest entry"),
        "smaller": ("keep the least", "pick the bottom", "least entry"),
        "concatenation": ("concatenate P, Q", "append Q to P", "join P, Q"),
        "successor": ("increment P", "step up from P", "count up from P once"),
        "predecessor": ("decrement P", "step down from P", "count down from P"),
        "ten_more": (
            "add five to P twice",
            "count up from P five and five",
            "raise P by a pair of fives",
        ),
        "double": ("double P", "double the value of P", "return P, doubled"),
        "triple": ("triple P", "treble the value of P", "return P, tripled"),
        "tenfold": ("append a zero to P", "put a zero after P", "pad P with a zero"),
        "half": ("divide P by two", "take fifty percent of P", "split P evenly in two"),
        "square": ("raise Q to the second power", "second power of Q", "Q to the power two"),
        "cube": ("cube Q", "take the cube of Q", "return Q, cubed"),
    },
)
