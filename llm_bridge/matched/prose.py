"""The matched set in English, Chinese and French."""

from llm_bridge.matched.wording import Form

ENGLISH = Form(
    frames=(
        "Q: If m is {a} and n is {b}, what is {slot}?\nA: The answer is",
        "Suppose that m is {a} and n is {b}. Find {slot}. The answer is",
        "Let m be {a} and let n be {b}. What do you get for {slot}? You get",
    ),
    phrases={
        "sum": ("m plus n", "the total of m and n together", "m increased by n"),
        "difference": ("m minus n", "the amount by which m exceeds n", "m less n"),
        "product": ("m times n", "the product of m and n", "n lots of m"),
        "remainder": ("m modulo n", "the leftover of m over n", "what m over n leaves"),
        "larger": ("the larger of m and n", "the bigger one", "the higher one"),
        "smaller": ("the smaller of m and n", "the lesser one", "the lower one"),
        "concatenation": ("m followed by n", "m with n written after it", "the digits m then n"),
        "successor": ("one more than m", "the number after m", "m plus one"),
        "predecessor": ("one less than m", "the number before m", "m minus one"),
        "ten_more": ("ten more than m", "m plus ten", "m increased by ten"),
        "double": ("twice m", "two times m", "twice as much as m"),
        "triple": ("three times m", "three times as much as m", "m times three"),
        "tenfold": ("ten times m", "ten times as much as m", "m times ten"),
        "half": ("half of m", "half as much as m", "one half of m"),
        "square": ("n squared", "the square of n", "n times itself"),
        "cube": ("n to the third power", "the third power of n", "n times n times n"),
    },
)

CHINESE = Form(
    frames=(
        "已知甲数是{a}，乙数是{b}，那么{slot}是",
        "问：甲数为{a}，乙数为{b}，{slot}是多少？\n答：",
        "设甲数等于{a}，乙数等于{b}，则{slot}等于",
    ),
    phrases={
        "sum": ("甲数与乙数的和", "甲数加上乙数", "两数相加的结果"),
        "difference": ("甲数与乙数的差", "甲数减去乙数", "两数之差"),
        "product": ("甲数与乙数的积", "甲数乘以乙数", "两数相乘的结果"),
        "remainder": ("甲数除以乙数的余数", "甲数对乙数取余", "甲数模乙数"),
        "larger": ("较大的数", "两数中大的那个", "两数的最大值"),
        "smaller": ("较小的数", "两数中小的那个", "两数的最小值"),
        "concatenation": ("两数连写所得的数", "两数按顺序连写", "两数依次拼成的数"),
        "successor": ("比甲数大一的数", "甲数的下一个整数", "甲数的后继"),
        "predecessor": ("比甲数小一的数", "甲数的上一个整数", "甲数的前驱"),
        "ten_more": ("比甲数大十的数", "甲数加上十", "甲数增加十以后的数"),
        "double": ("甲数的两倍", "甲数翻一番后的数", "甲数乘以二的结果"),
        "triple": ("甲数的三倍", "三个甲数相加", "甲数乘以三"),
        "tenfold": ("甲数的十倍", "十个甲数相加", "甲数扩大到十倍后的数"),
        "half": ("甲数的一半", "甲数的二分之一", "甲数除以二的结果"),
        "square": ("乙数的平方", "乙数的二次方", "乙数自乘的结果"),
        "cube": ("乙数的立方", "乙数的三次方", "三个乙数连乘的结果"),
    },
)

FRENCH = Form(
    frames=(
        "Soit u égal à {a} et v égal à {b}. Que vaut {slot} ? La réponse est",
        "Exercice : si u vaut {a} et v vaut {b}, que vaut {slot} ?\nRéponse :",
        "On donne à u la valeur {a} et à v la valeur {b}. Alors {slot} vaut",
    ),
    phrases={
        "sum": ("u augmenté de v", "u ajouté à v", "u majoré de v"),
        "difference": ("la différence entre u et v", "l'écart entre u et v", "u moins v"),
        "product": ("u fois v", "v fois u", "le nombre u pris v fois"),
        "remainder": ("le reste de u par v", "le résidu de u par v", "le reste de u sur v"),
        "larger": ("le plus grand des deux", "le plus élevé des deux", "le plus grand"),
        "smaller": ("le plus petit des deux", "le moins élevé des deux", "le plus petit"),
        "concatenation": ("u suivi du chiffre v", "u accolé à v", "v écrit après u"),
        "successor": ("le successeur de u", "l'entier qui suit u", "u augmenté d'une unité"),
        "predecessor": ("le prédécesseur de u", "l'entier qui précède u", "u diminué de un"),
        "ten_more": ("u augmenté de dix", "u majoré d'une dizaine", "dix ajouté à u"),
        "double": ("deux fois u", "u multiplié par deux", "u ajouté à lui-même"),
        "triple": ("trois fois u", "u multiplié par trois", "u pris trois fois"),
        "tenfold": ("dix fois u", "le décuple de u", "u multiplié par dix"),
        "half": ("la moitié de u", "u partagé en deux", "la moitié du nombre u"),
        "square": ("le carré de v", "v élevé au carré", "v multiplié par lui-même"),
        "cube": ("v puissance trois", "v exposant trois", "v à la puissance trois"),
    },
)
