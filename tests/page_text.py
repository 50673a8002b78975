"""What a reader sees on a page, taken from its HTML."""

import base64
import html
import re
from pathlib import Path
from xml.etree import ElementTree


def answer_of(path):
    """The words that the page opens with, down to its data set and budget."""
    opening = Path(path).read_text().partition("</h1>")[2].partition("<dl>")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", opening)).split())


def figure_texts(path):
    """Every label of each figure, by the figure's heading."""
    figures = re.findall(r'<img alt="([^"]*)"[^>]*base64,([^"]*)"', Path(path).read_text())
    return {
        html.unescape(heading): [
            text.text for text in ElementTree.fromstring(base64.b64decode(svg)).findall(".//{*}text")
        ]
        for heading, svg in figures
    }


def table_of(path, heading):
    section = Path(path).read_text().partition(f"<h2>{heading}</h2>")[2].partition("</section>")[0]
    rows = re.findall("<tr>(.*?)</tr>", section)
    return [[html.unescape(cell) for cell in re.findall("<t[dh][^>]*>(.*?)</t[dh]>", row)] for row in rows]
