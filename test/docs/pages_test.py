"""Links lead somewhere, the references are complete, and the check of snippets can fail."""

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


def help_of(*command):
    program = [OPTIONS.bin / "goldshard", *command, "--help"]
    return subprocess.run(program, capture_output=True, text=True, check=True).stdout


def flags_in(text):
    return set(re.findall(r"--[a-z][a-z-]*", text))


class References(unittest.TestCase):
    def test_the_command_line_has_every_flag_of_every_command_and_no_other(self):
        start, *parts = re.split(r"^## (.*)\n", prose(ROOT / "docs/command-line.md"), flags=re.M)
        sections = dict(zip(parts[::2], parts[1::2], strict=True))
        shared = flags_in(start + sections.pop("Shared options"))
        listing = re.search(r"^commands:\n(.*?)\n\n", help_of(), flags=re.M | re.S | re.I)[1]
        self.assertCountEqual(re.findall(r"^  (\w+)", listing, flags=re.M), sections)

        offered_by_any = flags_in(help_of())
        for command, section in sections.items():
            with self.subTest(command=command):
                offered = flags_in(help_of(command).partition("Examples:")[0])
                offered_by_any |= offered
                inherited = shared if "--model" in offered else {"--help", "--json"}
                self.assertEqual(offered - inherited - flags_in(section), set(), "not in the docs")
                self.assertEqual(flags_in(section) - offered, set(), "not in the program")
        self.assertEqual(shared - offered_by_any, set(), "not in the program")

    def test_every_cause_is_on_the_page_about_reports(self):
        header = (ROOT / "src/judge/diagnosis/causes.hpp").read_text(encoding="utf-8")
        causes = set(re.findall(r'= "([a-z0-9-]+)";', header))
        self.assertIn("missing-reduce", causes)
        listed = set(re.findall(r"`([a-z0-9-]+)`", prose(ROOT / "docs/reports.md")))
        self.assertEqual(causes - listed, set())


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
