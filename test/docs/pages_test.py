"""The docs' links lead somewhere, and the tool that keeps their snippets fresh can fail."""

import argparse
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
parser = argparse.ArgumentParser()
parser.add_argument("--bin", type=Path, default=ROOT / "build/bin")
OPTIONS, REST = parser.parse_known_args()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


class Links(unittest.TestCase):
    def test_every_link_within_the_project_has_a_target(self):
        self.assertTrue(PAGES)
        for page in PAGES:
            text = re.sub(r"`[^`\n]*`", "", prose(page))
            for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
                with self.subTest(page=page.name, link=link):
                    path, _, anchor = link.partition("#")
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))


class Refresh(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.page = Path(folder.name) / "page.md"

    def refresh(self, *options):
        tool = [sys.executable, "-B", ROOT / "scripts/docs/refresh.py", "--bin", OPTIONS.bin]
        return subprocess.run([*tool, self.page, *options], capture_output=True, text=True)

    def test_a_stale_block_fails_until_it_is_refreshed(self):
        for comment, wanted in (
            (
                'code: CMakeLists.txt "add_subdirectory(test)" "(examples)"',
                "\nadd_subdirectory(test)\n",
            ),
            ("run: goldshard --version", "$ goldshard --version\ngoldshard "),
        ):
            self.page.write_text(f"before\n<!-- {comment} -->\n```\nold\n```\nafter\n")
            self.assertEqual(self.refresh("--check").returncode, 1)
            self.assertIn("\nold\n", self.page.read_text())
            self.assertEqual(self.refresh().returncode, 0)
            self.assertIn(wanted, self.page.read_text())
            self.assertTrue(self.page.read_text().endswith("\n```\nafter\n"))
            self.assertEqual(self.refresh("--check").returncode, 0)

    def test_a_block_that_cannot_be_filled_is_named(self):
        for text, complaint in (
            ('<!-- code: CMakeLists.txt "no such words" -->\n```\n```\n', "no such words"),
            ("<!-- code: absent.cpp -->\n```\n```\n", "absent.cpp"),
            ("<!-- run: goldshard check --tp 0 -->\n```\n```\n", "failed"),
            ("<!-- code: CMakeLists.txt -->\n\n```\n```\n", "no fenced block"),
        ):
            self.page.write_text(text)
            outcome = self.refresh()
            self.assertEqual(outcome.returncode, 1)
            self.assertIn(complaint, outcome.stderr)
            self.assertEqual(self.page.read_text(), text)


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *REST])
