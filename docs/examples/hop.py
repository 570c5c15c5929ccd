"""A two-step lookup for cities.csv: from a city to its country, and then to a fact about that."""

from subspan import named

CITIES = {
    "France": """Lyon Marseille Bordeaux Toulouse Nantes Lille Strasbourg Grenoble Montpellier
        Rennes Dijon Cannes""",
    "Germany": """Munich Hamburg Frankfurt Cologne Stuttgart Dresden Leipzig Bremen Dortmund
        Nuremberg Hanover Heidelberg""",
    "Italy": """Milan Naples Turin Florence Venice Genoa Bologna Palermo Verona Pisa Parma
        Siena""",
    "Japan": """Osaka Kyoto Nagoya Yokohama Sapporo Hiroshima Kobe Fukuoka Sendai Nagasaki
        Kawasaki Niigata""",
    "China": """Shanghai Guangzhou Shenzhen Chengdu Nanjing Wuhan Tianjin Hangzhou Chongqing
        Harbin Qingdao Suzhou""",
    "Russia": """Novosibirsk Yekaterinburg Kazan Sochi Vladivostok Volgograd Omsk Rostov
        Irkutsk Murmansk Smolensk Krasnodar""",
}
COUNTRY = {city: country for country, cities in CITIES.items() for city in cities.split()}
CAPITAL = {
    "France": "Paris",
    "Germany": "Berlin",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "China": "Beijing",
    "Russia": "Moscow",
}
LANGUAGE = {
    "France": "French",
    "Germany": "German",
    "Italy": "Italian",
    "Japan": "Japanese",
    "China": "Chinese",
    "Russia": "Russian",
}


def program(row):
    country = named("country", COUNTRY[row["city"]])
    return CAPITAL[country] if row["question"] == "capital" else LANGUAGE[country]
