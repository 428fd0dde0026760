import re
import tempfile
from pathlib import Path

from psstrategy.strategy import HashName, Mode, Strategy, StrategyFactory, parse_strategy
from tests.strategy.base_case import StrategyTestCase, create_all_strategies

ROOT = Path(__file__).parents[2]


class FileTest(StrategyTestCase):
    def setUp(self):
        super().setUp()
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def load_text(self, name, text, encoding="utf-8"):
        (self.directory / name).write_bytes(text.encode(encoding))
        return Strategy.load(self.directory / name)

    def test_every_strategy_round_trips_through_json_and_toml(self):
        for strategy in [
            *create_all_strategies(),
            StrategyFactory.create_half_async_strategy(None),
        ]:
            strategy.set_program_config({"split_method": HashName, "wait_port": False})
            strategy.set_trainer_runtime_config({"rpc_deadline": "500"})
            strategy.set_server_runtime_config({"_rpc_get_thread_num": 2})
            strategy.set_debug_opt({"dump_param": ["größe"], "dump_fields_path": "2027"})
            for name in ("s.json", "s.toml"):
                strategy.save(self.directory / name)
                loaded = Strategy.load(self.directory / name)
                self.assertEqual(loaded, strategy)
                self.assertEqual(loaded.resolve(), strategy.resolve())

    def test_only_mode_is_required(self):
        self.assertEqual(
            self.load_text("s.toml", 'mode = "geo"'), StrategyFactory.create_geo_strategy()
        )

    def test_case_bom_line_endings_and_number_format_are_normalised(self):
        for name, text in [
            ("S.TOML", '\ufeffMode = "Half_Async"\r\n\r\nmax-staleness = 3\r\n'),
            ("s.json", '\ufeff{"MODE": " half-async",\r\n "Max_Staleness": 3}'),
            ("quoted.toml", 'mode = "half-async"\nmax_staleness = "3"'),
            ("point.json", '{"mode": "half-async", "max_staleness": 3.0}'),
        ]:
            self.assertEqual(
                self.load_text(name, text), StrategyFactory.create_half_async_strategy(3)
            )

    def test_error_names_file_and_cause(self):
        for name, text, cause in [
            ("s.toml", "", "'mode' is missing"),
            ("s.toml", "mode = geo", "not valid TOML.*line 1"),
            ("s.toml", 'mode = "goe"', "Did you mean 'geo'"),
            ("s.toml", 'mode = "geo"\nupdate_frequncy = 5', "Did you mean 'update_frequency'"),
            ("s.toml", 'mode = "sync"\nmax_staleness = 5', "belongs to mode half-async"),
            ("s.toml", 'mode = "sync"\nwire_dtype = "float16"', r"under \[build_strategy\]"),
            ("s.toml", 'mode = "sync"\nbuild_strategy = 1', "must be a table"),
            ("s.toml", 'mode = "sync"\nprogram_config.geo_sgd_mode = true', "contradicts"),
            ("s.toml", 'mode = "geo"\nprogram_config.geo_sgd_need_push_nums = 5', "update_freq"),
            ("s.json", '{"mode": "geo", "mode": "sync"}', "given twice"),
            ("s.json", '["geo"]', "table of keys"),
            ("s.json", " " * 2**21, "1 MiB"),
            ("s.yaml", "mode: geo", "must end in .toml or .json"),
        ]:
            with self.subTest(cause), self.assertRaisesRegex(ValueError, f"{name}: .*{cause}"):
                self.load_text(name, text)
        with self.assertRaisesRegex(ValueError, "save it as UTF-8"):
            self.load_text("s.toml", 'mode = "geo"', "utf-16")

    def test_each_mode_has_sample_file(self):
        for mode in Mode:
            sample = ROOT / "servers" / "strategies" / f"{mode}.toml"
            self.assertIs(parse_strategy(str(sample)).resolve().mode, mode)

    def test_documentation_lists_every_key(self):
        documented_keys = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "strategies.md").read_text()))
        for section in StrategyFactory.create_sync_strategy().to_dict().values():
            if isinstance(section, dict):
                self.assertEqual(section.keys() - documented_keys, set())


class CommandLineTest(StrategyTestCase):
    def test_mode_names_and_arguments_are_parsed(self):
        for text, expected in [
            ("sync", StrategyFactory.create_sync_strategy()),
            ("ASYNC", StrategyFactory.create_async_strategy()),
            ("half-async", StrategyFactory.create_half_async_strategy(8)),
            ("half_async:0", StrategyFactory.create_half_async_strategy(0)),
            ("half-async:none", StrategyFactory.create_half_async_strategy(None)),
            ("geo", StrategyFactory.create_geo_strategy(100)),
            ("geo:25", StrategyFactory.create_geo_strategy(25)),
        ]:
            self.assertEqual(parse_strategy(text), expected)

    def test_errors_name_the_cause(self):
        for text, cause in [
            ("asink", "Did you mean 'async'"),
            ("", "Choose from: sync, async, half-async, geo"),
            ("sync:3", "takes no number"),
            ("geo:0", "update_frequency must be at least 1"),
            ("geo:", "update_frequency"),
            ("half-async:-1", "max_staleness"),
            ("no/such.toml", "cannot read the strategy file no/such.toml"),
        ]:
            with self.subTest(text), self.assertRaisesRegex(ValueError, cause):
                parse_strategy(text)
