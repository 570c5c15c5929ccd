"""A two-step lookup for cities.csv: from a city to its country, and then to a fact about that."""

from subspan import named

CITIES = {
    "China": """Shanghai Guangzhou Shenzhen Chengdu Nanjing Wuhan Tianjin Hangzhou Chongqing
        Harbin""",
    "France": """Lyon Marseille Bordeaux Toulouse Nantes Lille Strasbourg Grenoble Montpellier
        Cannes""",
    "Germany": """Munich Hamburg Frankfurt Cologne Stuttgart Dresden Leipzig Bremen Dortmund
        Nuremberg""",
    "Italy": """Milan Naples Turin Florence Venice Genoa Bologna Palermo Verona Pisa""",
    "Japan": """Osaka Kyoto Nagoya Yokohama Sapporo Hiroshima Kobe Fukuoka Sendai Nagasaki""",
    "Spain": """Barcelona Seville Valencia Bilbao Malaga Granada Zaragoza Alicante Pamplona
        Salamanca""",
}
COUNTRY = {city: country for country, cities in CITIES.items() for city in cities.split()}
CAPITAL = {
    "China": "Beijing",
    "France": "Paris",
    "Germany": "Berlin",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Spain": "Madrid",
}
LANGUAGE = {
    "China": "Chinese",
    "France": "French",
    "Germany": "German",
    "Italy": "Italian",
    "Japan": "Japanese",
    "Spain": "Spanish",
}


def program(row):
    country = named("country", COUNTRY[row["city"]])
    return CAPITAL[country] if row["question"] == "capital" else LANGUAGE[country]
