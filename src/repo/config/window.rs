//! `window`: the hours of the week in which a wave may start applies.

use jiff::{
    ToSpan,
    civil::{Date, Time, Weekday},
    tz::TimeZone,
};

use crate::model::time::Moment;

/// Daylight saving can take one week's window away, so the next is at most two weeks off.
const DAYS_SEARCHED: usize = 17;

pub struct Window {
    /// The days on which the window opens.
    pub days: Vec<Weekday>,
    pub from: Time,
    /// If this is not after `from`, the window closes on the next day.
    pub to: Time,
    pub zone: TimeZone,
}

impl Window {
    /// `now` if the window is open, or else when it next opens.
    pub fn next_open(&self, now: Moment) -> Option<Moment> {
        let yesterday = self
            .zone
            .to_datetime(now.timestamp())
            .date()
            .yesterday()
            .ok()?;
        let days = yesterday
            .series(1.day())
            .take(DAYS_SEARCHED)
            .filter(|day| self.days.contains(&day.weekday()));
        let mut spans = days.filter_map(|day| self.span_on(day));
        spans
            .find(|(opens, closes)| opens < closes && now < *closes)
            .map(|(opens, _)| opens.max(now))
    }

    /// The time of day in UTC at which it opens, in January and in July.
    pub fn openings_in_utc(&self) -> impl Iterator<Item = Time> {
        let spans = [1, 7]
            .into_iter()
            .filter_map(|month| self.span_on(Date::constant(2027, month, 15)));
        spans.map(|(opens, _)| TimeZone::UTC.to_datetime(opens.timestamp()).time())
    }

    fn span_on(&self, day: Date) -> Option<(Moment, Moment)> {
        let at = |day: Date, time| {
            self.zone
                .to_timestamp(day.to_datetime(time))
                .ok()
                .map(Moment::from)
        };
        let last_day = if self.to > self.from {
            day
        } else {
            day.tomorrow().ok()?
        };
        Some((at(day, self.from)?, at(last_day, self.to)?))
    }
}

/// When the first of a wave's windows opens. `None` if one is open now, or if the wave has none.
pub fn closed_until(windows: &[Window], now: Moment) -> Option<Moment> {
    let opens = windows
        .iter()
        .map(|window| window.next_open(now).unwrap_or(Moment(u64::MAX)))
        .min();
    opens.filter(|opens| *opens > now)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::path::RepoPath,
        repo::config::{Config, source::SourceFile},
    };

    fn config(window: &str) -> Config {
        let text = format!("version: 1\nwaves: [{{name: prod, window: {window}}}]\n");
        Config::parse(
            &SourceFile::new("fleetrun.yaml", text),
            &RepoPath::default(),
        )
        .unwrap()
    }

    fn opens(window: &str, now: &str) -> String {
        let now = now.parse::<jiff::Timestamp>().unwrap().into();
        closed_until(&config(window).waves[0].windows, now)
            .map_or("open".into(), |opens| opens.to_string())
    }

    #[test]
    fn a_window_keeps_its_local_hours_across_daylight_saving() {
        let office = "{days: [mon, Tuesday], from: '09:00', to: '16:00', zone: Europe/Oslo}";
        assert_eq!(
            opens(office, "2027-03-22T07:59:59Z"),
            "2027-03-22T08:00:00Z"
        );
        assert_eq!(opens(office, "2027-03-22T08:00:00Z"), "open");
        assert_eq!(opens(office, "2027-03-23T14:59:59Z"), "open");
        assert_eq!(
            opens(office, "2027-03-23T15:00:00Z"),
            "2027-03-29T07:00:00Z"
        );
    }

    #[test]
    fn an_hour_that_is_skipped_opens_nothing_and_one_that_repeats_opens_once() {
        let night = "{days: [sun], from: '02:00', to: '03:00', zone: Europe/Oslo}";
        assert_eq!(opens(night, "2027-03-21T02:00:00Z"), "2027-04-04T00:00:00Z");
        assert_eq!(opens(night, "2027-10-30T12:00:00Z"), "2027-10-31T00:00:00Z");
        assert_eq!(opens(night, "2027-10-31T01:59:00Z"), "open");
    }

    #[test]
    fn a_window_may_cross_midnight_or_last_all_day_and_a_list_opens_with_its_first() {
        let friday_night = "{days: [fri], from: 22:00, to: 6:00}";
        assert_eq!(opens(friday_night, "2027-01-02T05:59:00Z"), "open");
        assert_eq!(
            opens(friday_night, "2027-01-01T05:59:00Z"),
            "2027-01-01T22:00:00Z"
        );
        assert_eq!(opens("{days: [sat]}", "2027-01-02T23:59:59Z"), "open");
        assert_eq!(
            opens("{from: '23:00', to: '24:00'}", "2027-01-03T00:00:00Z"),
            "2027-01-03T23:00:00Z"
        );
        assert_eq!(
            opens("[{days: [wed]}, {days: [tue]}]", "2027-01-03T00:00:00Z"),
            "2027-01-05T00:00:00Z"
        );
    }

    #[test]
    fn the_time_given_is_the_first_at_which_the_window_is_open() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let zone = rng
                .choice([
                    "Europe/Oslo",
                    "America/Santiago",
                    "Australia/Lord_Howe",
                    "Asia/Kathmandu",
                ])
                .unwrap();
            let day = rng.choice(["sat", "sun", "mon"]).unwrap();
            let from = rng.u8(..24);
            let to = (from + rng.u8(1..24)) % 24;
            let config = config(&format!(
                "{{days: [{day}], from: '{from}:00', to: '{to}:00', zone: {zone}}}"
            ));
            let windows = &config.waves[0].windows;
            let now = Moment(1_800_000_000 + rng.u64(..32_000_000));
            let Some(opens) = closed_until(windows, now) else {
                continue;
            };
            assert_eq!(closed_until(windows, opens), None);
            assert_eq!(
                closed_until(windows, Moment(rng.u64(now.0..opens.0))),
                Some(opens)
            );
        }
    }
}
