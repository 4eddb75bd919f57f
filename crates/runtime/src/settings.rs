//! The settings that were written into this copy of the runtime.

use forelink_format::Settings;

pub fn get_settings() -> &'static Settings {
    static SETTINGS: Settings = Settings::BLANK;
    // The compiler must not assume the blank values.
    core::hint::black_box(&SETTINGS)
}
